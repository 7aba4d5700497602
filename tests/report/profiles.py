"""Made-up profiles, whose every figure is known."""

from pathlib import Path

from bench_runner.profiling.profile import (
    Bound,
    Ceilings,
    Finding,
    Layer,
    Line,
    ModuleProfile,
    Phase,
    Profile,
    Rank,
    Span,
)

STARTUP_S = 4.0
TRAINING_S = {
    Phase.LOADER: 0.030,
    Phase.TRANSFER: 0.002,
    Phase.FORWARD: 0.018,
    Phase.BACKWARD: 0.036,
    Phase.OPTIMIZER: 0.004,
    Phase.OTHER: 0.010,
}
INFERENCE_S = dict.fromkeys(Phase, 0.0) | {Phase.FORWARD: 0.09, Phase.OTHER: 0.01}
CEILINGS = Ceilings(
    device="cpu", dtype="float32", threads=2, flops_per_s=100e9, bytes_per_s=10e9, cache_bytes_per_s=40e9
)


def layer(name, kind="Linear", time_s=0.003, flops=240e6, size=4e6, bound=Bound.ARITHMETIC):
    return Layer(
        module="Encoder",
        name=name,
        kind=kind,
        dtype="float32",
        calls=1,
        forward_s=time_s / 3,
        backward_s=2 * time_s / 3,
        python_s=0.0,
        flops=flops,
        bytes=size,
        compute_share=flops and flops / time_s / CEILINGS.flops_per_s,
        bandwidth_share=size and size / time_s / CEILINGS.bytes_per_s,
        bound=bound,
    )


def transformer_layers():
    layers = [layer("", "Encoder", 0.001, flops=0, size=0, bound=Bound.PYTHON)]
    layers.append(layer("rope", "Rotary", 0.002, flops=None, size=None, bound=None))
    for block in (f"transformer.encoder.layer.{index}" for index in range(6)):
        layers.append(layer(f"{block}.intermediate.dense"))
        layers.append(layer(f"{block}.output.dense", time_s=0.0029))
        layers.append(layer(f"{block}.attention.self.query", time_s=0.001, flops=60e6, size=1.5e6))
        layers.append(layer(f"{block}.output.norm", "LayerNorm", 0.001, flops=4e6, size=8e6, bound=Bound.MEMORY))
        layers.append(layer(f"{block}.act", "GELU", 0.0006, flops=1e5, size=2e5, bound=Bound.PYTHON))
    return layers


def rank(number, phases_s, steps, thread="MainThread", label="Encoder"):
    timeline = []
    now_s = STARTUP_S
    for step in range(steps):
        for phase, duration_s in phases_s.items():
            if duration_s and phase != Phase.OTHER:
                span = Span(phase=phase, start_s=now_s, duration_s=duration_s, thread=thread, step=step, label=label)
                timeline.append(span)
            now_s += duration_s
    return Rank(rank=number, steps=steps, step_phases_s=phases_s, timeline=timeline)


def bare_profile(phases_s=INFERENCE_S, steps=1, **fields):
    """A profile of one module, with no layer, line or finding unless `fields` has them."""
    step_s = sum(phases_s.values())
    module = ModuleProfile(
        name="Encoder",
        method="forward",
        file=str(Path("train.py").absolute()),
        line=31,
        parameters=66_900_000,
        calls=steps,
        shapes=[[[8, 128], [8, 128]]],
        distinct_shapes=min(steps, 24),
        time_s=steps * phases_s[Phase.FORWARD],
        share=phases_s[Phase.FORWARD] / step_s,
    )
    defaults = {
        "command": "python train.py --lr 3",
        "has_finished": True,
        "device": "cpu",
        "startup_s": STARTUP_S,
        "watched_s": steps * step_s,
        "steps": steps,
        "step_phases_s": phases_s,
        "modules": [module],
        "lines": [],
        "ranks": [rank(0, phases_s, steps)],
    }
    return Profile(**defaults | fields)


def training_profile():
    """Two ranks that train a transformer in steps of 100 ms."""
    file = str(Path("train.py").absolute())
    starved = Finding(
        kind="starved_loader",
        what="The model waits for its batches, which the DataLoader reads in the main process, one after another.",
        file=file,
        line=28,
        share=0.3,
        fix="Pass num_workers=4 and persistent_workers=True to the DataLoader, so that it reads while the model works.",
    )
    waits = Finding(kind="sync", what="loss.item() waits.", file=file, line=35, share=0.07, fix="Log less often.")
    code = "    writer.add_histogram('weights', model.classifier.weight.detach().cpu().numpy(), global_step=step)"
    return bare_profile(
        TRAINING_S,
        steps=50,
        has_finished=False,
        ranks=[rank(number, TRAINING_S, steps=50) for number in (0, 1)],
        lines=[Line(file=file, line=36, code=code, callee="numpy.histogram", share=0.08)],
        layers=transformer_layers(),
        ceilings=[CEILINGS],
        utilisation=0.61,
        findings=[starved, waits],
    )
