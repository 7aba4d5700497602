import copy
import io

import pytest
import torch

from bench_runner.backends.advice import snippet
from bench_runner.backends.spec import Usage
from bench_runner.devices.spec import CPU
from bench_runner.report.console import make_console
from bench_runner.report.recommendation import print_advice
from bench_runner.store.rows import planned_row
from tests.harness import experiment
from tests.known_models import small_convnet


def measured(
    overrides, time_s, speedup=None, verdict="faster", verification="passed", device_name="Card", benchmark="inference"
):
    row = planned_row(experiment(*overrides.split()), benchmark, "sweep", 0)
    row |= {"run_id": "run", "status": "ok", "time_s": time_s, "device": "cuda:0", "device_name": device_name}
    row |= {"input_shape": [row["batch_size"], 3, 8, 8], "is_baseline": speedup is None}
    if speedup:
        row |= {"speedup": speedup, "speedup_low": speedup - 0.01, "speedup_high": speedup + 0.01, "verdict": verdict}
        row |= {"verification": verification, "relative_error": 1e-3, "verified_batch_size": row["batch_size"]}
        row |= {"baseline_status": "ok", "memory_saved_bytes": 0, "verified_on": "noise"}
    return row


def advice(store, *rows):
    text = io.StringIO()
    print_advice(make_console(text), rows, store)
    return text.getvalue()


@pytest.mark.quick
def test_the_fastest_setting_that_is_verified_and_clears_the_baseline(store):
    text = advice(
        store,
        measured("", 1.0),
        measured("precision=amp_fp16", 0.9, 1.5),
        measured("precision=amp_bf16", 0.1, 1.2),  # Its own time had a lucky moment.
        measured("precision=fp16", 0.5, 2.0, verification="unstable"),
        measured("precision=bf16", 0.3, 3.0, verdict="inconclusive"),
    )
    assert "Use precision=amp_fp16 optimize=default." in text and "is 2.00x as fast, but its check is unstable" in text


@pytest.mark.quick
def test_a_batch_size_is_not_preferred_until_it_is_paired(store):
    rows = [measured(f"batch_size={size}", seconds) for size, seconds in ((1, 1.0), (8, 2.0), (64, 32.0))]
    text = advice(store, *rows)
    assert "Use " not in text and f"reproduce {rows[1]['signature']} baseline.batch_size=64" in text

    rows = [measured("baseline.batch_size=1", 1.0)]
    rows += [measured(f"baseline.batch_size=1 batch_size={size}", 0.1, gain) for size, gain in ((8, 2.0), (64, 1.5))]
    text = advice(store, *rows)
    assert "Use batch_size=8 precision=fp32" in text and "2.00x" in text and "preferred" not in text


@pytest.mark.quick
def test_each_unpaired_batch_size_keeps_its_own_answer(store):
    rows = [measured("precision=amp_fp16", 0.5, 2.0), measured("batch_size=8 precision=tf32", 1.0, 1.3)]
    text = advice(store, *rows, measured("precision=tf32", 1.0, 1.3, device_name="Other"))
    assert "With batch_size=1, use precision=amp_fp16" in text and "With batch_size=8, use precision=tf32" in text
    assert text.count("Recommendation for") == 2


@pytest.mark.parametrize(
    ("benchmark", "key", "values", "more"),
    [
        ("inference", "chunk_size", (64, 128), ""),
        ("train", "batch_size", (2, 8), ""),
        ("track", "suite.track.overlap", (0.25, 0.5), "model=htdemucs suite=track"),
    ],
)
@pytest.mark.quick
def test_other_work_gets_another_answer_and_is_never_advised(store, benchmark, key, values, more):
    def rows(setting, *figures):
        return [measured(f"{more} {key}={value} {setting}", *figures, benchmark=benchmark) for value in values]

    assert advice(store, *rows("", 1.0)) == ""
    text = advice(store, *rows("", 1.0), *rows("precision=tf32", 0.5, 2.0))
    assert all(f" {key}={value} {benchmark} on Card" in text for value in values)
    assert text.count("Use precision=tf32") == 2


@pytest.mark.parametrize(
    ("bottleneck", "waits", "said", "unsaid"),
    [
        ("compute", [0.2], "would save at most that 20%", "more data.workers"),
        ("data", [0.6], "Try more data.workers", "The model is"),
        ("data", [0.6, 0.7], "More workers were no quicker", "Try more"),
        ("data", [0.01], "only just keeps up", "Try more"),
    ],
)
@pytest.mark.quick
def test_the_advice_on_a_pipeline_does_not_contradict_itself(store, bottleneck, waits, said, unsaid):
    rows = [
        measured(f"suite=pipeline data.workers={workers}", 1 + wait, benchmark="pipeline")
        | {"workers": workers, "data_wait_s": wait * (1 + wait), "bottleneck": bottleneck, "cpu_count": 16}
        | {"throughput": 1, "compute_throughput": 2}
        for workers, wait in enumerate(waits, 1)
    ]
    text = advice(store, *rows)
    assert said in text and unsaid not in text


@pytest.mark.quick
def test_advice_on_tf32_and_autotuning_is_only_what_was_measured(store):
    text = advice(store, measured("", 1.0), measured("cudnn_benchmark=true", 1.0, 1.0, verdict="same"))
    assert "cuDNN autotuning: 1.00x (0.99-1.01), same" in text and "TF32 everywhere was not measured" in text


@pytest.mark.parametrize(
    ("benchmark", "overrides"),
    [
        ("inference", "precision=bf16 optimize=channels_last"),
        ("inference", "precision=amp_bf16 optimize=jit"),
        pytest.param("inference", "optimize=compile", marks=pytest.mark.slow),
        pytest.param("inference", "optimize=aot", marks=pytest.mark.slow),
        ("train", "optimize=jit"),
        ("train", "precision=amp_fp16"),
        ("train", "precision=fp16 optimize=channels_last"),
    ],
)
def test_the_printed_lines_run(warm_compiler, benchmark, overrides):
    torch.manual_seed(0)
    model = small_convnet()
    x = torch.randn(4, 3, 8, 8)
    target = torch.arange(4)
    before = copy.deepcopy(model)
    names = {"model": model, "x": x, "target": target, "loss_fn": torch.nn.functional.cross_entropy}
    names["optimizer"] = torch.optim.SGD(model.parameters(), lr=0.1)
    config = experiment(*overrides.split()).config
    exec("\n".join(snippet(config.setting, Usage(CPU, benchmark == "train"), type(config.model), 4)), names)
    if benchmark == "inference":
        assert names["y"].dtype == (torch.bfloat16 if "bf16" in overrides else torch.float32)
        torch.testing.assert_close(names["y"].float(), before.eval()(x), atol=0.02, rtol=0.02)
    else:
        torch.nn.functional.cross_entropy(before(x), target).backward()
        expected = before[-1].bias - 0.1 * before[-1].bias.grad
        torch.testing.assert_close(model[-1].bias.float(), expected, atol=1e-3, rtol=0)


@pytest.mark.quick
def test_the_printed_lines_leave_token_ids_alone():
    table = torch.nn.Embedding(1000, 4)
    config = experiment("precision=bf16").config
    names = {"model": table, "x": torch.tensor([257, 999])}
    exec("\n".join(snippet(config.setting, Usage(CPU, False), type(config.model), 1)), names)
    assert torch.equal(names["y"], table.weight[[257, 999]]) and names["y"].dtype == torch.bfloat16
