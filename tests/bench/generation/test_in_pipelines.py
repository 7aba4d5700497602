"""`tune suite=generate --out`, and then each export inside a user's pipeline on 50 unseen inputs.

The pipeline is interleaved in blocks with its unchanged form, and with hand-written CTranslate2, faster-whisper and
optimum-intel programs. One of those drops out once it cannot meet the limit on quality. EXPORTS names a folder that
keeps what was built, to be used again, and BUDGET is that of each search.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy
import pytest

from bench_runner.core import units
from bench_runner.portable.usage_statistics import switch_off_usage_statistics
from tests.harness import ROOT, needs
from tests.spoken import needs_espeak, sentences, write_speech

pytestmark = [pytest.mark.benchmark, needs("transformers", "ctranslate2", "jiwer"), needs_espeak]

PROGRAMS = Path(__file__).with_name("programs.py")
INTEL = ROOT / ".venv-intel/bin/python"
SEEN = 40
UNSEEN = 50
BLOCK = 5
PAUSE_S = 0.25  # in which the last program's threads stop spinning
CASES = {
    "t5-small": ("google-t5/t5-small", "translation", 1, 64, None),
    "distilgpt2": ("distilbert/distilgpt2", "text", 1, 24, None),
    "whisper-tiny": ("openai/whisper-tiny", "speech", 5, 64, None),
    "whisper-base": ("openai/whisper-base", "speech", 1, 64, None),
    "SmolLM2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "chat", 1, 24, None),
    "t5-small within 15%": ("google-t5/t5-small", "translation", 1, 64, 0.15),
}
GAINS = {}


def requests_of(kind, part):
    texts = sentences(UNSEEN if part else SEEN, part)
    if kind == "translation":
        return [f"translate English to German: {text}" for text in texts]
    if kind == "chat":
        return [f"Say in a few words what happened. {text}" for text in texts]
    return texts


def write_inputs(folder, kind):
    """Returns the input to tune on. The programs get the unseen recordings as arrays at the model's rate."""
    unseen = requests_of(kind, part=1)
    seen = folder / "prompts.txt"
    if kind == "speech":
        import soundfile
        from scipy.signal import resample_poly

        seen = folder / "clips"
        write_speech(seen, requests_of(kind, part=0))
        files = write_speech(folder / "unseen", unseen)
        unseen = [str(file.with_suffix(".npy")) for file in files]
        for file, array in zip(files, unseen, strict=True):
            sound, rate = soundfile.read(file, dtype="float32")
            numpy.save(array, resample_poly(sound, 16000, rate))
    else:
        seen.write_text("\n".join(requests_of(kind, part=0)))
    (folder / "unseen.json").write_text(json.dumps(unseen))
    return seen


def tune(start, case, seen, limit):
    folder = Path(case["folder"])
    words = ["model=hf", f"model.name={case['name']}", "suite=generate", f"verify.input={seen}"]
    words += [f"suite.generate.new_tokens={case['new_tokens']}", f"output_dir={folder / 'outputs'}"]
    if case["kind"] == "speech":
        words += ["+suite.generate.kwargs.language=en", f"+suite.generate.kwargs.num_beams={case['beams']}"]
    if limit:
        words += ["--max-wer", f"{limit:.0%}"]
    words += ["--budget", os.environ.get("BUDGET", "15min"), "--out", str(folder / "fast")]
    began = time.monotonic()
    command = start("tune", *words, stderr=subprocess.STDOUT)
    printed = command.stdout.read()
    (folder / "tune.txt").write_text(printed)
    assert command.wait() == 0, printed
    (folder / "tune_s").write_text(str(time.monotonic() - began))


def loss_of(texts, own):
    """Returns the texts that differ, and the word errors."""
    import jiwer

    words = jiwer.process_words(*([" ".join(text.split()) for text in side] for side in (own, texts)))
    return sum(
        a != b for a, b in zip(texts, own, strict=True)
    ), words.substitutions + words.deletions + words.insertions


def interleaved(case, ways, limit):
    """Returns each way's seconds and texts, and the export's counts of calls. A way that dropped out has fewer."""
    log = Path(case["folder"], "programs.log")
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stack.enter_context(log.open("w"))}

        def answer(side):
            line = side.stdout.readline()
            assert line, log.read_text()[-3000:]
            return json.loads(line)

        sides = {}
        for way in ways:  # one by one, since two may convert into the same folder
            python = sys.executable if way in ("own", "export") else INTEL
            command = [python, PROGRAMS, way, json.dumps(case)]
            sides[way] = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            answer(sides[way])
        seconds = {way: [] for way in ways}
        texts = {way: [] for way in ways}
        for turn, first in enumerate(range(0, UNSEEN, BLOCK)):
            for way in list(sides)[:: -1 if turn % 2 else 1]:
                time.sleep(PAUSE_S)
                print(first, first + BLOCK, file=sides[way].stdin, flush=True)
                block_s, block = answer(sides[way])
                seconds[way].append(block_s)
                texts[way] += block
            all_words = sum(len(text.split()) for text in texts["own"]) * UNSEEN / len(texts["own"])
            for way in [way for way in sides if way not in ("own", "export")]:
                changed, errors = loss_of(texts[way], texts["own"])
                if errors > limit * all_words if limit else changed:
                    sides.pop(way).stdin.close()
        sides["export"].stdin.close()
        (calls,) = answer(sides["export"])
    return seconds, texts, calls


@pytest.mark.skipif(not INTEL.exists(), reason="`make bench-generation` installs optimum-intel and faster-whisper")
@pytest.mark.parametrize("title", CASES)
def test_an_export_in_the_users_pipeline(title, start, row, on_hub, tmp_path):
    name, kind, beams, new_tokens, limit = CASES[title]
    on_hub(name)
    switch_off_usage_statistics()
    folder = Path(os.environ.get("EXPORTS") or tmp_path, title.replace(" ", "-").rstrip("%")).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    case = {"name": name, "kind": kind, "beams": beams, "new_tokens": new_tokens, "folder": str(folder)}
    seen = write_inputs(folder, kind)
    if not (folder / "fast").exists():
        tune(start, case, seen, limit)
    record = json.loads((folder / "fast/export.json").read_text())
    precision = record["config"]["precision"]
    setting = f"{record['config']['optimize']['mode']} {precision['quantize'] or precision['autocast'] or 'fp32'}"
    row(f"{title}: the answer, and the search", f"{setting}, {units.clock(float((folder / 'tune_s').read_text()))}")

    ways = ["own", "export", "CTranslate2 float32", "CTranslate2 int8", "optimum-intel fp32", "optimum-intel int8"]
    if kind == "speech":
        ways += ["faster-whisper float32", "faster-whisper int8"]
    seconds, texts, calls = interleaved(case, ways, limit)
    (folder / "texts.json").write_text(json.dumps([seconds, texts], indent=1))
    words = sum(len(text.split()) for text in texts["own"])

    def gain_of(way):
        return sum(seconds["own"][: len(seconds[way])]) / sum(seconds[way])

    def quality_of(way):
        own = texts["own"][: len(texts[way])]
        changed, errors = loss_of(texts[way], own)
        share = errors / sum(len(text.split()) for text in own)
        is_within = len(own) == UNSEEN and (errors <= limit * words if limit else not changed)
        return f"{len(own) - changed} of {len(own)} the same, word error {share:.1%}", is_within

    for way in ways[2:]:
        row(f"{title}: {way}", f"{gain_of(way):.2f}x, {quality_of(way)[0]}")
    gain = gain_of("export")
    quality, is_within = quality_of("export")
    row(f"{title}: the export's texts", quality, f"within {limit:.0%}" if limit else "all the same", is_within)
    row(f"{title}: its calls in your own code", str(calls["original"]), "0", not calls["original"])
    best = max((gain_of(way) for way in ways[2:] if quality_of(way)[1]), default=1.0)
    row(f"{title}: the export, and the best by hand", f"{gain:.2f}x, {best:.2f}x", "within 5%", gain >= 0.95 * best)
    claim = record["measured"]["speedup"]
    row(f"{title}: the claim", f"{claim:.2f}x", "within 10%", abs(claim / gain - 1) <= 0.1)
    if not limit:
        GAINS[title] = gain


def test_three_models_gain_with_the_same_words(row):
    if len(GAINS) < 4:
        pytest.skip("too few of the models have run")
    count = sum(gain >= 1.2 for gain in GAINS.values())
    row("Models at 1.2x or more, with no limit typed", f"{count} of {len(GAINS)}", "3", count >= 3)
