import json
from pathlib import Path

import pytest

import bench_runner
from tests.harness import QUICK, column, hungry, known, write

MIB = 2**20
ATTENDS = [*hungry("Attends", "[batch,chunk,64]"), "suite=inference"]


@pytest.fixture
def fit(cli):
    return lambda *words, code=0: json.loads(cli("fit", "device=cpu", *words, "--format=json", code=code).out)


@pytest.mark.parametrize(
    "overrides",
    [
        [*ATTENDS, "batch_size=32", "chunk_size=512"],  # The peak moves from one layer to another.
        [*ATTENDS, "suite=train", "batch_size=1", "chunk_size=1000"],
        [*hungry("Recurs", "[batch,chunk,64]"), "suite=train", "batch_size=32", "chunk_size=512"],
        [
            *hungry("Deep", "[batch,8,chunk]"),
            "suite=train",
            "batch_size=96",
            "chunk_size=99",
            "suite.train.accumulate=3",
        ],
        [*hungry("Patches", "[batch,3,chunk,chunk]"), "suite=inference", "batch_size=2", "chunk_size=768"],
        [*hungry("OneLength", "[batch,chunk,64]"), "suite=inference", "batch_size=32", "chunk_size=256"],
        [
            *hungry("Shifts", "[batch,2,chunk]"),
            *["model.task=separation", "model.sample_rate=8000", "suite=track", "batch_size=64", "chunk_size=2s"],
        ],
    ],
    ids=[
        "attention",
        "batch of one",
        "loop",
        "accumulation",
        "patches",
        "one length",
        "a track of fewer chunks than the batch",
    ],
)
def test_it_predicts_a_size_that_it_does_not_run(fit, sweep, overrides):
    (answer,) = fit("threads=1", *overrides)
    probes = bench_runner.load()
    (row,) = sweep(*overrides)
    assert answer["predicted_bytes"] == pytest.approx(row["peak_memory_bytes"], rel=0.02)
    assert answer["low_bytes"] <= row["peak_memory_bytes"] <= answer["high_bytes"] and answer["fits"] is None
    assert probes.peak_memory_bytes.max() < row["peak_memory_bytes"] / 5 and row["signature"] not in set(
        probes.signature
    )
    assert (answer["signature"], answer["track_bytes"]) == (row["signature"], row["track_memory_bytes"])


def test_yes_only_above_the_range(fit, sweep):
    model = [*ATTENDS, "batch_size=8", "chunk_size=512", "threads=2"]
    (answer,) = fit(*model)
    low = answer["low_bytes"]
    high = answer["high_bytes"]
    answers = [fit(*model, f"memory_limit={limit}")[0] for limit in (low - 1, low, high - 1, high, 4 * high)]
    assert column(answers, "fits") == ["no", "unsure", "unsure", "yes", "yes"]
    assert column(answers, "largest_batch") == [7, 7, 7, 8, 32]
    assert sweep(*model, f"memory_limit={high}")[0]["status"] == "ok"


def test_max_memory_counts_the_process(fit, sweep):
    model = [*ATTENDS, "batch_size=8", "chunk_size=512", "threads=1"]
    (row,) = sweep(*model)
    assert row["peak_memory_bytes"] < 32 * MIB < 100 * MIB < row["process_memory_bytes"]
    tight, roomy = (fit(*model, f"--max-memory={limit}")[0] for limit in ("64MiB", "2GiB"))
    assert (tight["fits"], roomy["fits"]) == ("no", "yes")
    assert roomy["needed_high_bytes"] == pytest.approx(row["process_memory_bytes"], rel=0.15)


@pytest.mark.parametrize("how", ["all", "others"])
def test_a_cube_of_the_batch_is_within_the_range(fit, sweep, how):
    model = [*hungry("Triplets", "[batch,32]", how=how), "suite=inference", "batch_size=200", "threads=1"]
    (answer,) = fit(*model, "memory_limit=32MiB")
    (row,) = sweep(*model)
    assert answer["low_bytes"] <= row["peak_memory_bytes"] <= answer["high_bytes"] and answer["fits"] != "yes"


@pytest.mark.parametrize(
    ("model", "cause"),
    [(hungry("Triplets", "[batch,32]", how="numpy"), "NumPy"), (hungry("KeepsOutputs", "[batch,32]"), "each step")],
)
def test_what_probes_cannot_bound_is_never_a_yes(fit, model, cause):
    (answer,) = fit(*model, "suite=inference", "batch_size=384", "--max-memory=100GiB")
    assert (answer["fits"], answer["largest_batch"]) == ("unsure", 4 if cause == "NumPy" else 0) and cause in answer[
        "doubt"
    ]


def test_probes_are_used_again_only_for_models_that_a_signature_describes(fit):
    model = [*hungry("from_file", "[batch,32]", path=Path("net.json").absolute()), "suite=inference", "batch_size=8"]
    for width in (16, 2**15):
        write("net.json", json.dumps({"width": width}))
        assert fit(*model)[0]["parts"]["weights"] == 33 * width * 4
    built_in = ["model=waveunet", "model.width=2", "model.depth=2", "chunk_size=256", "suite=inference", "batch_size=8"]
    first = fit(*built_in)
    stored = len(bench_runner.load())
    assert fit(*built_in) == first and len(bench_runner.load()) == stored


def test_for_a_gpu_attention_counts_as_fused(fit):
    if pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a machine with no GPU")
    model = [*hungry("DropsAttention", "[batch,chunk,16]"), "suite=train", "batch_size=8", "chunk_size=8192"]
    (on_cpu,) = fit(*model)
    (on_gpu,) = fit(*model, "device=cuda", "--max-memory=2GiB")
    assert on_cpu["predicted_bytes"] > 3 * 8 * 8192**2 * 4
    assert on_gpu["predicted_bytes"] < 100 * MIB and on_gpu["fits"] == "unsure"


def test_a_shorter_chunk_is_named_where_no_batch_fits(cli, sweep):
    model = [*ATTENDS, "chunk_size=4096", "memory_limit=20MiB"]
    (answer,) = bench_runner.fit("device=cpu", *model, progress=False).to_dict("records")
    assert (answer["fits"], answer["largest_batch"]) == ("no", 0)
    assert 18 * MIB < sweep(*model, f"chunk_size={answer['largest_chunk']}")[0]["peak_memory_bytes"] <= 20 * MIB
    assert f"does with a length of {answer['largest_chunk']}" in cli("fit", "device=cpu", *model).out


def test_for_a_gpu_that_is_not_here_it_is_an_estimate_and_never_a_yes(cli, fit):
    if pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a machine with no GPU")
    model = [*ATTENDS, "batch_size=64", "chunk_size=64", "device=cuda", "precision=tf32"]
    roomy, tight = (fit(*model, f"--max-memory={limit}")[0] for limit in ("80GiB", "1MiB"))
    assert (roomy["is_estimate"], roomy["fits"], roomy["device"], tight["fits"]) == (True, "unsure", "cuda", "no")
    out = cli("fit", *model).out
    assert "Estimated peak" in out and "the CUDA context" in out


@pytest.mark.quick
def test_python_does_not_submit_a_job_that_it_would_not_wait_for(store):
    with pytest.raises(bench_runner.UsageError, match=r"launcher\.wait"):
        bench_runner.fit(*ATTENDS, "chunk_size=64", "launcher=slurm", "launcher.wait=false")
    assert not store.sweeps()


def test_mistakes(cli, fit):
    (broken,) = fit(*known("Misbehaves", how="shape_error"), "suite=inference", "--max-memory=1GiB", code=1)
    assert (broken["predicted_bytes"], broken["fits"]) == (None, "unsure") and "cannot be multiplied" in broken["error"]
    assert "fit takes suite=" in cli("fit", *QUICK, "suite=loader", code=2).err
    assert "with its unit" in cli(*QUICK, "memory_limit=lots", code=2).err
