"""`tune --out` on real calls. Each export then serves unseen inputs in a user's program, in a fresh environment.

The program is interleaved with its eager form and with hand-written dynamic sessions, in blocks of requests. Its
tokenizer or processor is inside the timed region. EXPORTS names a folder that keeps what was built, to be used again.
"""

import json
import os
import statistics
import subprocess
import sys
import time
import venv
from contextlib import ExitStack
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path

import numpy
import pytest
import torch

from bench_runner.core import units
from bench_runner.portable.usage_statistics import switch_off_usage_statistics
from tests import real_samples
from tests.bench.tuning.hand_written import sessions_of

pytestmark = pytest.mark.benchmark
transformers = pytest.importorskip("transformers")

PROGRAMS = Path(__file__).with_name("users_programs.py")
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DETR = "facebook/detr-resnet-50"
MINILM = real_samples.MINILM
REQUESTS = "suite.replay.batch_sizes=[1,1,4,32]"
LINES = 380
TWO_TEXTS = ["A short text.", "And one that is somewhat longer than it."]


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    switch_off_usage_statistics()
    folder = Path(os.environ.get("EXPORTS") or tmp_path_factory.mktemp("exports")).absolute()
    folder.mkdir(exist_ok=True)
    real_samples.write_lines(folder / "lines.txt", LINES, part=0)
    real_samples.write_lines(folder / "unseen.txt", LINES, part=1)
    if not (folder / "photographs").exists():
        real_samples.write_scenes(folder / "photographs", 16, part=0)
        real_samples.write_scenes(folder / "unseen photographs", 8, part=1)
    return folder


@pytest.fixture
def tuned(start, row, kept):
    def run(name, *words, **options):
        """The export's folder. The command's lines are kept beside it, each with its time."""
        folder = kept / name
        if not folder.exists():
            began = time.monotonic()
            command = start("tune", *words, "--out", str(folder), stderr=subprocess.STDOUT, **options)
            lines = [(time.monotonic() - began, line) for line in command.stdout]
            Path(f"{folder}.json").write_text(json.dumps(lines))
            assert command.wait() == 0, "".join(line for _, line in lines)
        times = [0, *(at for at, _ in json.loads(Path(f"{folder}.json").read_text()))]
        silence = max(later - earlier for earlier, later in pairwise(times))
        setting = json.loads((folder / "export.json").read_text())["config"]["optimize"]
        row(f"{name}: the answer", f"{ {key: value for key, value in setting.items() if value} }")
        row(
            f"{name}: the command, and its longest silence",
            f"{units.clock(times[-1])}, {silence:.0f} s",
            "20 s",
            silence < 20,
        )
        return folder

    return run


def fresh_python(place, *wanted):
    """A Python with only those packages. Each is a list of pip's arguments."""
    if not place.exists():
        venv.create(place, with_pip=True)
    python = str(place / "bin/python")
    for words in wanted:
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *words], check=True)
    return python


def users_python(kept, folder):
    libraries = [f"{name}=={version(name)}" for name in ("transformers", "sentence-transformers", "pillow")]
    torch_build = [f"torch=={version('torch').partition('+')[0]}"]
    return fresh_python(kept / "fresh", torch_build, [*libraries, "-r", folder / "requirements.txt"])


def in_blocks(commands, block, passes):
    """Each side's seconds for all requests, as the median of the passes, and what it printed at its end."""
    with ExitStack() as stack:
        log = stack.enter_context(Path("log").open("w"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
        sides = {name: stack.enter_context(subprocess.Popen(words, **pipes)) for name, words in commands.items()}

        def answer(name):
            line = sides[name].stdout.readline()
            assert line, Path("log").read_text()[-3000:]
            return json.loads(line)

        def serve(name, first, stop):
            print(first, stop, file=sides[name].stdin, flush=True)
            return answer(name)

        (count,) = {answer(name) for name in sides}
        for name in sides:
            serve(name, 0, block)
        totals = {name: [0.0] * passes for name in sides}
        for number in range(passes):
            for turn, first in enumerate(range(block, count, block)):
                for name in list(sides)[:: (-1) ** (number + turn)]:
                    totals[name][number] += serve(name, first, min(first + block, count))
        for side in sides.values():
            side.stdin.close()
        endings = {name: answer(name) for name in sides}
    return {name: statistics.median(seconds) for name, seconds in totals.items()}, endings


def race(row, kept, folder, program, rivals, block, passes=1):
    """Adds the export's rows. Returns each side's results."""
    commands = {"export": [users_python(kept, folder), "-I", PROGRAMS, *program, folder]}
    commands |= {
        name: [sys.executable, PROGRAMS, *program, side] for name, side in {"eager": "eager", **rivals}.items()
    }
    seconds, endings = in_blocks(commands, block, passes)
    gains = {name: seconds["eager"] / spent for name, spent in seconds.items()}
    best = max(rivals, key=gains.get)
    by_hand = ", ".join(f"{gains[name]:.2f}x in {name}" for name in rivals)
    text = f"{gains['export']:.2f}x; by hand {by_hand}"
    row(f"{folder.name}: the program", text, "within 3% or faster", seconds["export"] <= 1.03 * seconds[best])
    measured = json.loads((folder / "export.json").read_text())["measured"]
    claim = measured["speedup"]
    text = f"{claim:.2f}x; {measured['model_speedup']:.2f}x for the model alone"
    row(f"{folder.name}: its claim", text, "within 10%", abs(claim / gains["export"] - 1) <= 0.1)
    row(f"{folder.name}: its calls", json.dumps(endings["export"]["calls"]))
    return {name: numpy.array(ending["results"]) for name, ending in endings.items()}


def text_sessions(kept, name, repository, auto_class, output):
    example = dict(transformers.AutoTokenizer.from_pretrained(repository)(TWO_TEXTS, padding=True, return_tensors="pt"))
    if repository == DISTILBERT:
        example.pop("token_type_ids", None)
    return sessions_of(auto_class.from_pretrained(repository), example, [output], kept / f"{name} by hand")


def on_lines(kept, repository):
    return ["model=hf", f"model.name={repository}", f"verify.input={kept / 'lines.txt'}"]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_distilbert_pipeline_line_by_line(precision, tuned, row, kept, on_hub):
    on_hub(DISTILBERT)
    lossy = ["precision=int8_dynamic", "--min-agreement=95%"] if precision == "int8" else []
    folder = tuned(f"DistilBERT in {precision}", *on_lines(kept, DISTILBERT), *lossy, "--budget=4min")
    rivals = text_sessions(kept, "DistilBERT", DISTILBERT, transformers.AutoModelForSequenceClassification, "logits")
    results = race(row, kept, folder, ["classify", DISTILBERT, kept / "unseen.txt"], rivals[precision], block=20)
    same = {name: (labels == results["eager"]).mean() for name, labels in results.items()}
    text = f"{same['export']:.1%}; by hand {same['ONNX Runtime']:.1%}"
    least = 0.95 if lossy else 1
    row(f"{folder.name}: labels that agree", text, f"{least:.0%}", bool(same["export"] >= least))


def minilm(tuned, kept, precision):
    lossy = ["precision=int8_dynamic", "--min-agreement=85%"] if precision == "int8" else []
    return tuned(f"MiniLM in {precision}", *on_lines(kept, MINILM), REQUESTS, *lossy, "--budget=4min")


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_minilm_embeddings_in_requests_of_1_to_32(precision, tuned, row, kept, on_hub):
    on_hub(MINILM)
    folder = minilm(tuned, kept, precision)
    rivals = text_sessions(kept, "MiniLM", MINILM, transformers.AutoModel, "last_hidden_state")
    results = race(row, kept, folder, ["embed", MINILM, kept / "unseen.txt"], rivals[precision], block=4)
    cosines = {name: (embeddings * results["eager"]).sum(1).mean() for name, embeddings in results.items()}
    text = f"{cosines['export']:.6f}; by hand {cosines['ONNX Runtime']:.6f}"
    least = 0.99 if precision == "int8" else 0.999999
    row(f"{folder.name}: mean cosine similarity", text, str(least), bool(cosines["export"] >= least))


def test_detr_on_photographs_of_many_sizes(tuned, row, kept, on_hub):
    from bench_runner.models.sources.hf import timm_resnet

    on_hub(DETR)
    folder = tuned("DETR", "model=hf", f"model.name={DETR}", f"verify.input={kept / 'photographs'}", "--budget=10min")
    config = transformers.AutoConfig.from_pretrained(DETR)
    key_mapping = timm_resnet.replace_in(config) if timm_resnet.is_needed(config) else None
    net = transformers.DetrForObjectDetection.from_pretrained(DETR, config=config, key_mapping=key_mapping)
    torch.save(net, "detector.pt")
    example = {"pixel_values": torch.randn(1, 3, 200, 264), "pixel_mask": torch.ones(1, 200, 264, dtype=torch.int64)}
    rivals = sessions_of(net, example, ["logits", "pred_boxes"], kept / "DETR by hand", with_int8=False)
    results = race(row, kept, folder, ["detect", DETR, kept / "unseen photographs"], rivals["fp32"], block=1, passes=2)
    ours = results["export"]
    theirs = results["eager"]
    assert len(theirs) and ours.shape == theirs.shape and (ours[:, 0] == theirs[:, 0]).all()
    moved = float(abs(ours - theirs).max())
    row("DETR: boxes", f"The same {len(ours)}, within {moved:.3f} pixels", "the same", moved < 0.5)


def test_both_runtimes_are_tried_in_fp32_and_int8_on_one_core(start, row, kept, on_hub):
    import bench_runner

    on_hub(MINILM)
    core = {max(os.sched_getaffinity(0))}
    began = time.monotonic()
    words = [*on_lines(kept, MINILM), REQUESTS, "--budget=4min"]
    command = start("tune", *words, preexec_fn=lambda: os.sched_setaffinity(0, core))
    said = command.communicate()
    spent_s = time.monotonic() - began
    assert command.returncode == 0, said
    (kept / "MiniLM on one core.txt").write_text("".join(said))
    rows = bench_runner.load()
    measured = rows[rows["speedup"].notna() | (rows["status"] == "mismatch")]
    tried = {
        (mode.partition("+")[0], name[:4])
        for mode, name in zip(measured["optimize"], measured["precision"], strict=True)
    }
    wanted = {(runtime, name) for runtime in ("onnxruntime", "openvino") for name in ("fp32", "int8")}
    text = f"{len(tried & wanted)} of 4 in a command of {units.clock(spent_s)}"
    row("MiniLM on one core: runtimes in fp32 and int8", text, "4 within 4:00", wanted <= tried and spent_s <= 240)


BESIDE_A_BATCH = """
import runpy, statistics, sys, threading, time
import sentence_transformers
name, file, folder = sys.argv[1:]
lines = open(file).read().splitlines()
encoder = sentence_transformers.SentenceTransformer(name)
def median_query_s():
    is_done = threading.Event()
    def send_batches():
        while not is_done.is_set():
            encoder.encode(lines[:32])
    batches = threading.Thread(target=send_batches)
    batches.start()
    seconds = []
    for line in lines[32:92]:
        time.sleep(0.03)
        start = time.perf_counter()
        encoder.encode([line])
        seconds.append(time.perf_counter() - start)
    is_done.set()
    batches.join()
    return statistics.median(seconds)
before = median_query_s()
runpy.run_path(f"{folder}/model.py")["apply"](encoder)
print(before, median_query_s())
"""


def test_one_query_beside_a_batch_of_32(tuned, row, kept, on_hub):
    on_hub(MINILM)
    folder = minilm(tuned, kept, "fp32")
    words = [users_python(kept, folder), "-I", "-c", BESIDE_A_BATCH, MINILM, kept / "unseen.txt", folder]
    theirs, ours = map(float, subprocess.check_output(words).split())
    text = f"{units.seconds(ours)}; {units.seconds(theirs)} in transformers"
    row("MiniLM: one query beside a batch of 32", text, "at most twice", ours <= 2 * theirs)


FIRST_ANSWER = """
import sys
sys.path.insert(0, sys.argv[1])
import model, numpy
ids = numpy.array([[101, 1037, 2460, 3793, 1012, 102]])
output = model.load(framework="numpy")(input_ids=ids, token_type_ids=0 * ids, attention_mask=0 * ids + 1)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(peak.split()[1], *output["sentence_embedding"][0], flush=True)
"""


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_minilm_with_numpy_alone(precision, tuned, row, kept, on_hub):
    on_hub(MINILM)
    sentence_transformers = pytest.importorskip("sentence_transformers")
    folder = minilm(tuned, kept, precision)
    python = fresh_python(kept / "without torch", ["-r", folder / "requirements-numpy.txt"])
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        with subprocess.Popen([python, "-I", "-c", FIRST_ANSWER, folder], stdout=subprocess.PIPE, text=True) as process:
            peak_kib, *embedding = map(float, process.stdout.readline().split())
            seconds.append(time.perf_counter() - began)
    assert sentence_transformers.SentenceTransformer(MINILM).encode("A short text.") @ embedding > 0.97
    first_s = statistics.median(seconds)
    text = f"{first_s:.2f} s, {peak_kib / 1024:.0f} MiB"
    row(f"{folder.name}: first answer with NumPy", text, "0.5 s, 200 MiB", first_s <= 0.5 and peak_kib <= 200 * 1024)
