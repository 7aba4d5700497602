import json

import pytest
import torch

import bench_runner
from bench_runner.models.nets import resnet
from bench_runner.portable.checkpointing import checkpoint_blocks
from tests.exporting.folders import alone
from tests.harness import COMPARED, ROOT, VERIFIED, column, experiment, hungry
from tests.memory.hungry_models import Deep

DEEP = [*hungry("Deep", "[batch,8,256]", depth=4), "model.task=classification", "suite=train", "batch_size=12"]
PAIRED = [*VERIFIED, "baseline.enabled=true"]


@pytest.mark.quick
def test_off_is_the_signature_that_it_always_was():
    off = ["suite.train.accumulate=1", "suite.train.checkpointing=0", "suite.train.fused=false"]
    assert experiment(*DEEP, *off).signature == experiment(*DEEP).signature
    assert len({experiment(*DEEP, f"suite.train.checkpointing={all_}").signature for all_ in (1, 1.0, "true")}) == 1


@pytest.mark.parametrize(("setting", "most"), [("accumulate=5", 0.35), ("checkpointing=1", 0.5), ("fused=true", 1.01)])
def test_each_is_paired_and_verified_against_the_plain_step(sweep, setting, most):
    plain, row = sweep(
        *DEEP, "suite.train.optimizer=adam", f"suite.train.{setting.replace('=', '=null,')}", base=PAIRED
    )
    assert (
        plain["is_baseline"]
        and plain["verification"] is None
        and list(row["variant"]) == [f"suite.train.{setting.split('=')[0]}"]
    )
    assert (row["status"], row["verification"]) == ("ok", "passed") and row["relative_error"] < 1e-5 and row["speedup"]
    assert row["peak_memory_bytes"] == plain["peak_memory_bytes"] - row["memory_saved_bytes"]
    assert row["peak_memory_bytes"] < most * plain["peak_memory_bytes"]
    assert (row["update_error"] is not None) == ("fused" in setting)


def test_batch_norm_makes_accumulation_another_computation_but_not_checkpointing(sweep):
    normed = [*DEEP, "+model.kwargs.norm=true"]
    (accumulated,), (again,) = (
        sweep(*normed, f"suite.train.{setting}", base=VERIFIED) for setting in ("accumulate=2", "checkpointing=0.5")
    )
    assert accumulated["status"] == "mismatch" and "BatchNorm" in accumulated["error"]
    assert (again["status"], again["checkpointed_blocks"]) == ("ok", {"Residual": 2})
    assert "BatchNorm" in sweep(*normed, "suite.train.accumulate=2")[0]["warnings"]


def test_the_rounding_of_a_long_sum_is_no_mismatch_and_items_that_depend_on_each_other_are(sweep):
    separator = ["model=waveunet", "model.width=4", "model.depth=2", "model.lstm_layers=0", "chunk_size=2s"]
    (right,) = sweep(*separator, "suite=train", "batch_size=4", "suite.train.accumulate=2", base=VERIFIED)
    (wrong,) = sweep(*DEEP, *hungry("Contrasts", "[batch,8,256]"), "suite.train.accumulate=2", base=VERIFIED)
    assert (right["status"], wrong["status"]) == ("ok", "mismatch") and "Against the plain step" in wrong["error"]


def test_a_wrong_fused_update_is_a_mismatch(sweep):
    optimizer = f"suite.train.optimizer={ROOT}/tests/memory/hungry_models.py:HalfFused"
    (row,) = sweep(*DEEP, optimizer, "suite.train.fused=true", base=VERIFIED)
    assert row["status"] == "mismatch" and row["update_error"] == pytest.approx(0.5, rel=1e-3)


def test_a_fused_optimizer_counts_the_steps_that_it_skips(sweep):
    (row,) = sweep(*DEEP, "precision=amp_fp16", "suite.train.fused=true", "suite.train.loss_scale=1e30")
    assert (row["status"], row["skipped_steps"]) == ("mismatch", 2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["suite.train.accumulate=13"], "a batch of at least 13"),
        (["suite.train.accumulate=5", "optimize=jit"], "does not divide"),
        (["suite.train.checkpointing=1", "optimize=jit"], "A trace keeps all activations"),
        (["suite.train.checkpointing=1", "+model.kwargs.depth=1"], "no repeated blocks"),
        (["suite.train.fused=true", "suite.train.optimizer=rmsprop"], "no fused kernel"),
    ],
)
def test_what_could_not_take_effect_is_unsupported(sweep, overrides, message):
    (row,) = sweep(*DEEP, *overrides)
    assert row["status"] == "unsupported" and message in row["error"]


def test_accumulation_in_a_pipeline_and_on_ranks(sweep):
    model = [*DEEP, "suite=pipeline", "data.workers=0", "suite.pipeline.accumulate=1,2"]
    whole, pieces = sweep(*model)
    assert pieces["loss"] == pytest.approx(whole["loss"], rel=1e-4) and pieces["backward_s"] > 0
    assert column(sweep(*DEEP, "world_size=2", "suite.train.accumulate=2"), "status") == ["ok"]


@pytest.mark.quick
def test_the_blocks_of_a_resnet_are_its_residual_blocks():
    with torch.device("meta"):
        blocks = checkpoint_blocks(resnet.ResNet(18, 10), 1.0)
    assert [type(block).__name__ for block in blocks] == ["BasicBlock"] * 8


@pytest.mark.quick
def test_a_checkpointed_model_can_be_copied_and_saved():
    import copy
    import pickle

    model = Deep()
    checkpoint_blocks(model, 1.0)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin(torch.ones(1, 8, 4)).sum().backward()
        assert all(p.grad is not None for p in twin.parameters()) and all(p.grad is None for p in model.parameters())


@pytest.mark.slow
def test_tune_makes_a_batch_of_three_times_the_limit_fit_and_exports_it(cli, sweep):
    model = [*DEEP, "batch_size=16", "+model.kwargs.depth=8"]
    limit = sweep(*model)[0]["peak_memory_bytes"] // 3
    words = ["tune", *COMPARED, *model, "precision=fp32", "optimize=default", f"memory_limit={limit}"]
    words += ["--out=out", "--format=json"]
    answer = json.loads(cli(*words).out)
    best = answer["best"]
    rows = bench_runner.load(answer["sweep_id"])
    assert (best["batch_size"], best["verification"]) == (16, "passed") and best["peak_memory_bytes"] <= limit
    assert rows.peak_memory_bytes.max() <= 1.05 * limit and answer["export"]["relative_error"] < 1e-5
    assert {"accumulate", "checkpointing"} <= {
        word for entry in answer["settings"] for word in entry["setting"].replace("=", ".").split(".")
    }
    alone(f"""
        import copy
        from torch.profiler import profile
        net, plain = model.load(), model.load()
        def loss_of(forward, x, target):
            return torch.nn.functional.cross_entropy(forward(x), target)
        x, target = torch.randn(16, 8, 256), torch.randint(8, (16,))
        step = model.wrap(net, torch.optim.SGD(net.parameters(), 1.0), loss_of)
        with profile(profile_memory=True) as watched:
            loss = step(x, target)
        events = sorted((e.start_ns(), e.nbytes()) for e in watched.profiler.kineto_results.events())
        assert torch.tensor([size for _, size in events]).cumsum(0).max() < {limit}
        (wanted := loss_of(plain, x, target)).backward()
        assert error(loss, wanted) < 1e-5
        for updated, before in zip(net.parameters(), plain.parameters()):
            assert error(updated, before - before.grad) < 1e-4
    """)
