"""An export's README.md."""

import re
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import quote

from bench_runner.core import units
from bench_runner.exporting import layout
from bench_runner.exporting.record import ExportRecord
from bench_runner.portable import decoding
from bench_runner.report import claims
from bench_runner.report.text import printable

_TRAINING = """step = model.wrap(net, optimizer, lambda forward, x, target: loss_fn(forward(x).float(), target))
for x, target in loader:
    loss = step(x, target)"""
_OWN_STEP = """step = model.wrap(net, optimizer, lambda batch: your_step(net, batch, optimizer))
for batch in loader:
    step(batch)"""
_SEPARATING = "stems = model.separate(audio, sample_rate)  # [channels, time] to [sources, channels, time]"
_FORWARD_STAYS = "Only generate is replaced, and the forward pass stays your own."
_APPLYING = {
    "sentence-transformers": """encoder = SentenceTransformer(...)  # as your program makes it
model.apply(encoder)
embeddings = encoder.encode(texts)""",
    "transformers": """pipe = transformers.pipeline(...)  # as your program makes it
model.apply(pipe.model)  # or the model of from_pretrained
results = pipe(inputs)""",
    None: """net = ...  # your own module, with the weights that were exported
model.apply(net.eval())
with torch.no_grad():
    y = net({arguments})""",
}
_GENERATING = {
    "speech": """pipe = transformers.pipeline("automatic-speech-recognition", ...)  # as your program makes it
model.apply(pipe)  # or the model of from_pretrained, whose `generate` you call
text = pipe("speech.wav"{options})["text"]""",
    "text": """pipe = transformers.pipeline("text-generation", ...)  # as your program makes it
model.apply(pipe)  # or the model of from_pretrained, whose `generate` you call
results = pipe(prompt{options})""",
    "other": """net = ...  # the model of from_pretrained, or a pipeline that holds it
model.apply(net)
tokens = net.generate(**inputs{options})""",
}


def page(record: ExportRecord, more: Sequence[str] = ()) -> str:
    """Returns the text of an export's README.md. `more` are further paragraphs on its speed, in Markdown."""
    sections = [
        f"# {as_markdown(claims.model_text(record))}",
        *(f"**{as_markdown(warning)}**" for warning in record.warnings),
        f"It is {claims.speed_text(record, record.measured)}.",
        *_decoding(record),
        *more,
        *_start(record.applies),
        *_usage(record),
        *_sizes(record),
        "## What was measured",
        f"The speed and the loss come from this folder{_timed_through(record)}.",
        _table(("", ""), _facts(record)),
        "Another machine may give another speed-up. "
        "With bench-runner installed, `bench-runner check .` measures it there.",
        "## Files",
        _table(("", ""), _files(record)),
    ]
    return "\n\n".join(sections) + "\n"


def combined_page(records: Mapping[str, ExportRecord], more: Sequence[str] = ()) -> str:
    """Returns the README.md at the top of a folder of several modules. `records` are by their folders' names."""
    rows: list[tuple[str, ...]] = [
        (
            f"[{as_markdown(name)}]({layout.MODULES}/{quote(name)}/README.md)",
            as_markdown(claims.setting_text(record)),
            claims.speed_text(record, record.measured),
        )
        for name, record in records.items()
    ]
    sections = [
        f"# {as_markdown(', '.join(records))}",
        *more,
        *_start(applies=True),
        _table(("Module", "Setting", "Speed"), rows),
        "In your own code, `model.apply(net)` speeds up each of these modules that `net` is or holds. "
        "`model.calls(net)` counts the fast calls, and `model.remove(net)` undoes it.",
        "With bench-runner installed, `bench-runner check .` measures each module on this machine.",
    ]
    return "\n\n".join(sections) + "\n"


def _decoding(record: ExportRecord) -> Iterator[str]:
    """Yields the paragraphs on the options of `generate` that the claim holds for."""
    if not record.generation:
        return
    yield as_markdown(
        f"That holds for this decoding: {claims.decoding_text(record)}. "
        f"It gives {claims.rates_text(record.measured)}. "
        f"On {claims.input_text(record)}: {claims.loss_text(record, record.measured)}."
    )
    yield from map(as_markdown, claims.pipeline_texts(record))


def _start(applies: bool) -> Iterator[str]:
    """Yields the commands that install what the export needs, and that run a script with it."""
    install = f"pip install -r {layout.REQUIREMENTS}"
    if not applies:
        yield f"```sh\n{install}\n```"
        return
    yield f"```sh\n{install}\npython {layout.RUNNER} script.py ARGS  # or -m package ARGS, or a command's name\n```"
    yield (
        f"`{layout.RUNNER}` runs your unedited script with the export applied, and ends by saying how many calls were "
        "fast. It leaves a module with other weights alone."
    )


def as_markdown(text: str) -> str:
    """Returns the text on one line, escaped so that Markdown shows it as it is."""
    return re.sub(r"([\\`*<>|#&!~]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:]))", r"\\\1", printable(" ".join(text.split())))


def _python(*lines: str) -> str:
    return "\n".join(["```python", *lines, "```"])


def _table(headings: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [headings, ("---",) * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _arguments(record: ExportRecord) -> str:
    names = [described.partition(" ")[0] for described in record.inputs]
    return record.call or ", ".join(name if name.isidentifier() else "x" for name in names)


def _usage(record: ExportRecord) -> Iterator[str]:
    """Yields the paragraphs on each way to use the export, starting with the one that suits the user's program."""
    importing = "import model  # from this folder\n"
    if record.measured.get("own_step"):
        yield _python(importing, _OWN_STEP)
        yield "Your step runs the backward pass and the update itself. In fp16 it also needs its own `GradScaler`."
        return
    if record.benchmark == "train":
        yield _python(importing, _TRAINING)
        return
    loading = ["net = model.load()", f"y = net({_arguments(record)})"]
    applying = _APPLYING[record.library].format(arguments=_arguments(record))
    if record.separates:
        loading.append(_SEPARATING)
    if record.generation:
        options = "".join(f", {name}={value!r}" for name, value in record.generation["options"].items())
        loading = ["net = model.load()  # a model of transformers", f"tokens = net.generate(**inputs{options})"]
        applying = _GENERATING[record.generation["kind"]].format(options=options)
    if record.applies:
        yield _python(importing, applying)
        yield (
            "`apply` speeds up your own module in place, and raises if its weights are not the exported ones. "
            "`model.calls(net)` counts the fast calls and says why others were not, and `model.remove(net)` undoes it."
        )
        yield "Without your own module:"
        yield _python(*loading)
    else:
        yield _python(importing, *loading)
    if record.separates:
        yield "From a shell, `python model.py song.flac stems` writes a WAV file for each source."
    if record.library == "sentence-transformers":
        yield '`y["sentence_embedding"]` is each text\'s embedding. The outputs for padded positions are zeros.'
    if record.has_numpy_form:
        yield f"Without torch, after `pip install -r {layout.NUMPY_REQUIREMENTS}`:"
        call = f"y = net({_arguments(record)})  # NumPy arrays"
        if record.library:
            call += ', as return_tensors="np" gives them'
        yield _python('net = model.load(framework="numpy")', call)


def _sizes(record: ExportRecord) -> Iterator[str]:
    """Yields the section on which inputs are fast."""
    if record.generation:
        yield "## Which calls are fast"
        sentences = [record.other_sizes, claims.slow_calls_text(record.measured), _FORWARD_STAYS]
        yield as_markdown(" ".join(filter(None, sentences)))
        return
    yield "## Sizes"
    sentences = [as_markdown(record.other_sizes), claims.slow_calls_text(record.measured)]
    if record.applies and not record.measured.get("proven_shapes") and record.config["optimize"]["mode"] != "eager":
        sentences.append("After `apply`, only the measured shape is fast.")
    if record.benchmark != "train":
        sentences.append("A call with other arguments or values than were proven also runs in eager PyTorch.")
    if record.has_numpy_form:
        sentences.append("The NumPy form has no such code, and raises instead.")
    yield " ".join(filter(None, sentences))
    by_size = [sizes for sizes in record.measured.get("by_size") or () if sizes["speedup"]]
    if by_size:
        rows: list[tuple[str, ...]] = [
            (
                str(sizes["shape"]),
                f"{sizes['calls']:,}",
                units.seconds(sizes["baseline_time_s"] / sizes["calls"]),
                units.seconds(sizes["time_s"] / sizes["calls"]),
                f"{sizes['speedup']:.2f}x",
            )
            for sizes in by_size
        ]
        yield _table(("A typical call", "Calls", "Eager fp32", "This export", "The model's speed-up"), rows)


def _timed_through(record: ExportRecord) -> str:
    if record.benchmark in ("replay", "generate") and record.applies:
        return ". The speed is that of your own calls, on the saved module after `apply`"
    return ""


def _facts(record: ExportRecord) -> list[tuple[str, ...]]:
    measured = record.measured
    runtime = measured["runtime_version"] and f"{record.config['optimize']['mode']} {measured['runtime_version']}"
    machine = [claims.machine_text(measured), runtime, units.counted(measured["threads"], "thread")]
    peak_bytes = measured["peak_memory_bytes"]
    facts = {
        "Setting": claims.setting_text(record),
        "Timed in": f"{units.counted(measured['pairs'], 'pair')} of interleaved processes",
        "Loss against eager fp32": claims.loss_text(record, measured),
        "Its limits": ", ".join(claims.limit_texts(record)),
        "Checked on": claims.input_text(record),
        "Decoding": claims.decoding_text(record),
        "A typical call" if record.benchmark in ("replay", "generate") else "Shapes": ", ".join(record.inputs),
        "A picture's preprocessing": record.preprocessing,
        "Weights": measured["weights"],
        "Layers kept in float": ", ".join(measured["float_layers"] or ()),
        "Memory": peak_bytes and f"{units.size(peak_bytes)}, in the run that was exported",
        "Machine": ", ".join(filter(None, machine)),
        "Signature": f"{record.signature}, exported on {record.exported_at[:10]}",
    }
    return [(name, as_markdown(text)) for name, text in facts.items() if text]


def _files(record: ExportRecord) -> list[tuple[str, ...]]:
    samples = "synthetic samples to check it on"
    if record.measured["input"] != "noise" and not record.has_made_up_samples:
        samples = "**the real samples that it was checked on**"
    launcher: list[tuple[str, ...]] = []
    if record.benchmark != "train":
        launcher.append((f"`{layout.RUNNER}`, `startup/`", "What applies the export to a script"))
    if record.generation:
        launcher.append((f"`{decoding.FILE}`", "The ways of decoding that were proven"))
    return [
        *launcher,
        ("`model.py`", "The code to read. It runs on the `support_*` package."),
        ("`original.pt`", "The model in fp32, with your code. It is a pickle, so trust it as you would code."),
        ("`artifacts/`", "The weights, and what the mode built"),
        ("`export.json`, `check/`", f"The claim, and {samples}. Only the check reads them."),
    ]
