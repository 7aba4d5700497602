"""Could verification have failed? It must catch models that are broken on purpose, and pass those that are not."""

from collections import Counter
from itertools import product

import pytest
import torch

from bench_runner.verify.tolerances import tolerance_of
from bench_runner.verify.verification import verify
from tests.bench.accuracy import mutant_steps, mutants
from tests.fake_workers import in_process_pool
from tests.harness import VERIFIED, config_of

pytestmark = [pytest.mark.benchmark, pytest.mark.parametrize("family", mutants.FAMILIES)]
CHECKPOINTS = {}


@pytest.fixture
def checkpoint(family, on_hub, tmp_path_factory):
    pytest.importorskip({"htdemucs": "demucs", "roformer": "msst", "decoder": "transformers"}.get(family, "torch"))
    if family == "resnet":
        return on_hub("timm/resnet18.a1_in1k")
    if family not in CHECKPOINTS:
        with torch.enable_grad():
            weights, first_loss, last_loss = mutants.trained(family)
        assert last_loss < 0.7 * first_loss
        CHECKPOINTS[family] = tmp_path_factory.mktemp(family) / "trained.pt"
        torch.save(weights, CHECKPOINTS[family])
    return CHECKPOINTS[family]


def model(family, checkpoint):
    target = ["model=custom", "model.target=tests.bench.accuracy.mutants:build", f"+model.kwargs.family={family}"]
    return [*target, *mutants.FAMILIES[family].overrides, *([f"model.checkpoint={checkpoint}"] if checkpoint else [])]


def verdict_of(config, benchmark):
    """The product's check, with its workers' requests served in this process."""
    weights = "checkpoint" if config.model.checkpoint else "factory"
    with in_process_pool().factory(config, benchmark) as factory:
        return verify(factory, {"weights": weights}).outcome


def true_change(family, breakage, checkpoint):
    """By plain PyTorch in fp32: of the trained model's outputs, or in training its gradients or statistics."""
    from safetensors.torch import load_file

    own, sides = mutants.FAMILIES[family], []
    is_training = breakage in own.in_training
    shapes = {"resnet": (4, 3, 64, 64), "decoder": (2, mutants.TOKENS)}
    for is_broken in (False, True):
        net = own.build().train(is_training)
        net.load_state_dict(load_file(checkpoint) if family == "resnet" else torch.load(checkpoint))
        if is_broken:
            (own.in_inference | own.in_training)[breakage](net)
        torch.manual_seed(99)
        outputs = []
        for _ in range(4):
            x = torch.randn(shapes.get(family, (1, 2, mutants.SAMPLES))) * (1 if family == "resnet" else 0.1)
            with torch.set_grad_enabled(is_training):
                outputs.append(net(torch.randint(32, 127, x.shape) if family == "decoder" else x))
                if is_training:
                    (outputs[-1] * torch.randn_like(outputs[-1])).sum().backward()
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in net.parameters()]
        variances = [[x] for name, x in net.named_buffers() if name.endswith("running_var")]
        sides.append([gradients, *variances] if is_training else [outputs[1:]])
    right, broken = ([torch.cat([x.flatten() for x in group]) for group in side] for side in sides)
    return max(float((b - a).norm() / a.norm()) for a, b in zip(right, broken, strict=True))


def test_breakages_are_caught(family, checkpoint):
    own, counts, missed = mutants.FAMILIES[family], Counter(), []
    for benchmark in ("inference", "train"):  # Or this way of asking might refuse everything.
        whole = config_of(*VERIFIED, *model(family, checkpoint), f"suite={benchmark}")
        assert verdict_of(whole, benchmark) in ("passed", "partial")
    for breakage in own.in_inference | own.in_training:
        benchmark = "train" if breakage in own.in_training else "inference"
        change, verdicts = true_change(family, breakage, checkpoint), []
        for precision in ("fp32", "amp_bf16"):
            for weights in (checkpoint, None):
                settings = [f'+model.kwargs.breakage="{breakage}"', f"precision={precision}", f"suite={benchmark}"]
                config = config_of(*VERIFIED, *model(family, weights), *settings)
                verdicts.append(verdict := verdict_of(config, benchmark))
                matters = change > tolerance_of(config, False)
                size = "beyond" if matters else "within"
                counts[precision, "trained" if weights else "untrained", size, verdict] += 1
                if matters and (verdict != "failed" if weights else verdict == "passed"):
                    missed.append((breakage, precision, bool(weights), verdict))
        print(f"\n{family}, {breakage}: changes {change:.1e}; {', '.join(verdicts)}", end="")
    print("", *(f"{family} {' '.join(key)}: {count}" for key, count in sorted(counts.items())), sep="\n")
    assert not missed


def test_right_settings_are_not_refused(family, checkpoint, sweep):
    # A trace of the decoder freezes its cache, which is no right setting.
    modes = "optimize=jit,channels_last" if family != "decoder" else "optimize=compile"
    rows = []
    for weights in (checkpoint, None):
        rows += sweep(*model(family, weights), modes, base=VERIFIED)
        rows += sweep(*model(family, weights), "precision=amp_fp16,amp_bf16,bf16", base=VERIFIED)
    ran = [row for row in rows if row["status"] != "unsupported"]
    for row in ran:
        setting = " ".join(row[key] for key in ("weights", "benchmark", "precision", "optimize"))
        print(f"\n{family} {setting}: {row['verification']} {row['relative_error']} {row['error'] or ''}", end="")
    print(f"\n{family}, right settings: {dict(Counter(row['verification'] for row in ran))}")
    assert len(ran) >= 8 and all(row["verification"] in ("passed", "partial", "loss_only") for row in ran)


def judged_as_variants(sweep, family, overrides, key, values):
    """Each value's verdict against the first, in fp32 and in bf16."""
    listed = ",".join(f'"{value}"' for value in values)
    settings = ["suite=train", "precision=fp32,amp_bf16", f"{key}={listed}", f"variants=[{key.lstrip('+')}]"]
    rows, verdicts = sweep(*overrides, *settings, base=VERIFIED), {}
    for row, (precision, value) in zip(rows, product(("fp32", "amp_bf16"), values), strict=True):
        verdicts[value.rpartition(":")[2], precision] = row["verification"] or row["status"]
        print(
            f"\n{family}, {value.rpartition(':')[2]}, {precision}: {row['verification']} {row['error'] or ''}", end=""
        )
    return {key: verdict for key, verdict in verdicts.items() if verdict not in ("ok", "unsupported")}


def assert_sorted(family, what, verdicts, wrong):
    """Where bf16's own rounding drowns the gradients, `loss_only` is the answer, and is never recommended."""
    counts = Counter(
        ("wrong" if name in wrong else "right", precision, verdict) for (name, precision), verdict in verdicts.items()
    )
    print("", *(f"{family} {what} {' '.join(key)}: {count}" for key, count in sorted(counts.items())), sep="\n")
    for (name, precision), verdict in verdicts.items():
        allowed = ["failed"] if name in wrong else ["passed", "partial"]
        assert verdict in allowed + ["loss_only"] * (precision != "fp32"), (name, precision)


def test_wrong_updates_are_caught_and_right_ones_pass(family, checkpoint, sweep):
    names = [f"tests.bench.accuracy.mutant_steps:{name}" for name in (*mutant_steps.RIGHT, *mutant_steps.WRONG)]
    verdicts = judged_as_variants(sweep, family, model(family, checkpoint), "model.step", names)
    assert_sorted(family, "updates", verdicts, mutant_steps.WRONG)


def test_dropped_randomness_is_caught_and_right_dropout_passes(family, checkpoint, sweep):
    names = [*mutants.RIGHT_DROPOUT, *mutants.WRONG_DROPOUT]
    verdicts = judged_as_variants(sweep, family, model(family, checkpoint), "+model.kwargs.dropout", names)
    assert_sorted(family, "dropout", verdicts, mutants.WRONG_DROPOUT)
