import copy
import io

import pytest
import torch

from bench_runner.report.console import make_console
from bench_runner.report.recommendation import print_advice
from bench_runner.report.snippet import snippet
from bench_runner.specs.devices import CPU
from bench_runner.specs.modes import Usage
from bench_runner.store.rows import planned_row
from tests.harness import experiment
from tests.known_models import small_convnet


def measured(overrides, time_s, speedup=None, verdict="faster", verification="passed", device_name="Card"):
    row = planned_row(experiment(*overrides.split()), "inference", "sweep", 0)
    row |= {"run_id": "run", "status": "ok", "time_s": time_s, "device": "cuda:0", "device_name": device_name}
    row |= {"input_shape": [row["batch_size"], 3, 8, 8], "is_baseline": speedup is None}
    if speedup:
        row |= {"speedup": speedup, "speedup_low": speedup - 0.01, "speedup_high": speedup + 0.01, "verdict": verdict}
        row |= {"verification": verification, "relative_error": 1e-3, "verified_batch_size": row["batch_size"]}
        row |= {"baseline_status": "ok", "memory_saved_bytes": 0, "verified_on": "noise"}
    return row


def advice(store, *rows):
    print_advice(make_console(text := io.StringIO()), rows, store)
    return text.getvalue()


def test_the_fastest_setting_that_is_verified_and_clears_the_baseline(store):
    text = advice(
        store,
        measured("", 1.0),
        measured("precision=amp_fp16", 0.9, 1.5),
        measured("precision=amp_bf16", 0.1, 1.2),  # Its own time had a lucky moment.
        measured("precision=fp16", 0.5, 2.0, verification="unstable"),
        measured("precision=bf16", 0.3, 3.0, verdict="inconclusive"),
    )
    assert "Use precision=amp_fp16 optimize=default." in text and "is faster, but its check is unstable" in text


def test_one_recommendation_for_each_model_and_kind_of_device_at_its_best_batch(store):
    rows = [measured(f"batch_size={size}", seconds) for size, seconds in ((1, 1.0), (8, 2.0), (64, 32.0))]
    rows += [measured(f"batch_size={size}", 1.0, device_name="Other") for size in (1, 64)]
    rows += [measured("model=resnet50 precision=tf32", 1.0, 1.3)]
    text = advice(store, *rows)
    assert text.count("Recommendation for") == 3 and "Use batch_size=8 " in text and "Use batch_size=64 " in text


def test_a_speed_up_at_another_size_is_not_hidden(store):
    text = advice(store, measured("batch_size=8", 1.0), measured("precision=amp_fp16", 0.5, 2.0))
    assert "Use batch_size=8 precision=fp32" in text and "With batch_size=1, precision=amp_fp16" in text


def test_advice_on_tf32_and_autotuning_is_only_what_was_measured(store):
    text = advice(store, measured("", 1.0), measured("cudnn_benchmark=true", 1.0, 1.0, verdict="same"))
    assert "cuDNN autotuning: 1.00x (0.99-1.01), same" in text and "TF32 everywhere was not measured" in text


@pytest.mark.parametrize(
    ("benchmark", "overrides"),
    [
        ("inference", "precision=bf16 optimize=channels_last"),
        ("inference", "precision=amp_bf16 optimize=jit"),
        ("inference", "optimize=compile"),
        ("inference", "optimize=aot"),
        ("train", "optimize=jit"),
        ("train", "precision=amp_fp16"),
        ("train", "precision=fp16 optimize=channels_last"),
    ],
)
def test_the_printed_lines_run(benchmark, overrides):
    torch.manual_seed(0)
    model, x, target = small_convnet(), torch.randn(4, 3, 8, 8), torch.arange(4)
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
