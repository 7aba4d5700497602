"""A seeded sample of other people's models, unedited, in both runtimes, and their exports on fresh inputs.

`PARITYBENCH=` names a clone of jansel/pytorch-jit-paritybench. `SEED=` and `MODELS=` choose the sample, `EXPORTED=`
how many of them are exported, and `RESULTS=` a file to go on from. Each core takes models in turn.

A model is eligible if it imports, has weights, and gives finite numbers in eager eval mode. A check calls it about a
hundred times, so one call may take at most `GFLOP=` billion operations. `GFLOP=inf` lifts that, and takes hours.
"""

import io
import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import nullcontext, redirect_stderr
from itertools import islice
from pathlib import Path

import pytest

import bench_runner
from bench_runner.core.errors import BenchError
from bench_runner.run import local
from bench_runner.run.workers.pool import WorkerPool
from tests.bench.runtimes import paritybench
from tests.exporting.folders import BRIEFLY
from tests.harness import ROOT, needs

CLONE = os.environ.get("PARITYBENCH")
SEED = int(os.environ.get("SEED", "0"))
MODELS = int(os.environ.get("MODELS", "200"))
EXPORTED = int(os.environ.get("EXPORTED", "20"))
MOST_FLOPS = 1e9 * float(os.environ.get("GFLOP", "5"))
RUNTIMES = ("onnxruntime", "openvino")
VERIFIED = ("passed", "partial")  # the outcomes that the export accepts in fp32
SETTINGS = ["model=custom", "model.target=net.py:build", "model.example=net.py:example", "suite=inference"]
SETTINGS += ["device=cpu", "threads=1", "timeout_s=300", "baseline.enabled=false", *BRIEFLY]
COMPARE = Path(__file__).with_name("compare_export.py")
SHOWN = ("status", "verification", "error", "warnings", "fast_parts", "torch_operators")

pytestmark = [
    pytest.mark.benchmark,
    needs(*RUNTIMES, "onnxscript"),
    pytest.mark.skipif(not CLONE, reason="PARITYBENCH= names a clone of jansel/pytorch-jit-paritybench"),
]


def test_public_models(row, tmp_path):
    results_file = ROOT / os.environ.get("RESULTS", tmp_path / "results.jsonl")
    results = measure_sample(results_file, tmp_path)
    assert len(results) == MODELS
    for runtime in RUNTIMES:
        rows = {result["name"]: result["rows"][runtime] for result in results}
        failed = {name: measured for name, measured in rows.items() if not is_verified(measured)}
        share = 1 - len(failed) / MODELS
        in_parts = sum(bool(measured["fast_parts"]) for measured in rows.values() if is_verified(measured))
        partly_seen = sum(measured["verification"] == "partial" for measured in rows.values())
        text = f"{share:.1%} of {MODELS} ({in_parts} in parts, {partly_seen} `partial`)"
        what = f"Verified in {runtime}, with seed {SEED} and up to {MOST_FLOPS / 1e9:g} GFLOP"
        row(what, text, "at least 95%", share >= 0.95)
        for name, measured in failed.items():
            cause = " ".join(str(measured["error"] or measured["warnings"]).split())[:200]
            row(name, f"{measured['status']}, {measured['verification']}: {cause}")

    exports = {result["name"]: result["export"] for result in results if result["export"]}
    wrong = {name: export["wrong"] for name, export in exports.items() if export.get("wrong")}
    refused = {name: export["refused"] for name, export in exports.items() if "refused" in export}
    compared = sum(export.get("compared", 0) for export in exports.values())
    text = f"{len(wrong)} of {len(exports) - len(refused)}, in {compared} calls"
    row("Exports that are silently wrong on fresh inputs", text, "none", not wrong and bool(compared or not EXPORTED))
    for name, cause in (wrong | refused).items():
        row(f"The export of {name}", " ".join(str(cause).split())[:200])


def is_verified(measured):
    return measured["status"] == "ok" and measured["verification"] in VERIFIED


def measure_sample(results_file, scratch):
    """Returns the results of the sample's models. Those that the file lacks are measured, and added to it."""
    known = {}
    if results_file.exists():
        known = {result["name"]: result for result in map(json.loads, results_file.read_text().splitlines())}
    sample = list(islice(eligible_models(scratch, known), MODELS))
    context = multiprocessing.get_context("spawn")
    cores = context.Queue()
    for core in os.sched_getaffinity(0):
        cores.put(core)
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), context, start_lane, (cores,)) as lanes:
        running = []
        for place, (name, folder, batch_size) in enumerate(sample):
            exported_in = RUNTIMES[place % 2] if place < EXPORTED else None
            if name not in known:
                running.append(lanes.submit(measure, name, folder, batch_size, exported_in))
        try:
            for finished in as_completed(running):
                result = finished.result()
                known[result["name"]] = result
                with results_file.open("a") as file:
                    print(json.dumps(result), file=file)
        finally:
            lanes.shutdown(cancel_futures=True)
    return [known[name] for name, _, _ in sample]


def eligible_models(scratch, known):
    """Yields the name, the folder and the example's batch size of each eligible model, in the seed's order."""
    for name, source in paritybench.candidates(ROOT / CLONE, SEED):
        if name in known:
            yield name, None, None
            continue
        folder = Path(tempfile.mkdtemp(prefix=re.sub(r"\W", "_", name), dir=scratch))
        (folder / "net.py").write_text(source, encoding="utf-8")
        batch_size = paritybench.eligible_batch_size(folder / "net.py", MOST_FLOPS)
        if batch_size:
            yield name, folder, batch_size


def start_lane(cores):
    """Takes a core, and lends all of this process's sweeps one fork server, which saves importing torch for each."""
    os.sched_setaffinity(0, {cores.get()})
    pool = WorkerPool(["onnx", "onnxscript", *RUNTIMES, "tests.bench.runtimes.warm_exporter"])
    local.WorkerPool = lambda *_: nullcontext(pool)


def measure(name, folder, batch_size, exported_in):
    """Sweeps one model over both runtimes. The batch size is typed only because reading it would import torch."""
    os.chdir(folder)
    start = time.monotonic()
    table = bench_runner.sweep(*SETTINGS, f"batch_size={batch_size}", optimize=list(RUNTIMES), progress=False)
    rows = {measured["optimize"]: measured for measured in json.loads(table.to_json(orient="records"))}
    export = None
    if exported_in and is_verified(rows[exported_in]):
        export = export_and_compare(rows[exported_in]["signature"])
    os.chdir(folder.parent)
    shutil.rmtree(folder)
    shown = {runtime: {column: measured[column] for column in SHOWN} for runtime, measured in rows.items()}
    return {"name": name, "rows": shown, "export": export, "seconds": round(time.monotonic() - start, 1)}


def export_and_compare(signature):
    try:
        with redirect_stderr(io.StringIO()):
            bench_runner.export(signature, "fast", *BRIEFLY, untrained=True, progress=False)
    except BenchError as refusal:
        return {"refused": str(refusal)}
    done = subprocess.run([sys.executable, "-P", COMPARE], capture_output=True, text=True, timeout=300)
    if done.returncode:
        return {"refused": done.stderr.strip().splitlines()[-1:]}
    return json.loads(Path("compared.json").read_text())
