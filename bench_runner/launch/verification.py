"""Checks an experiment's output against that of eager fp32, in workers of their own."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench_runner.experiment.baseline import reference_of, with_options
from bench_runner.experiment.config import Config
from bench_runner.launch.subject import Subject
from bench_runner.launch.workers import WorkerFailed
from bench_runner.status import Status

# The relative error allowed in an output or a loss, and in gradients. docs/verdicts.md has the evidence.
TOLERANCES = {"fp32": (1e-4, 2e-2), "tf32": (5e-3, 0.2), "fp16": (1e-2, 0.2), "bf16": (5e-2, 0.5)}
_OWN_NOISE_FACTOR = 3


@dataclass(frozen=True)
class Verification:
    values: dict[str, Any]  # by column
    problem: str | None = None  # makes the row a mismatch
    warning: str | None = None


def tolerances_of(config: Config, device: str) -> tuple[float, float]:
    if config.verify.tolerance:
        return config.verify.tolerance, config.verify.tolerance
    precision = config.precision
    name: str = precision.autocast or precision.weights
    return TOLERANCES["tf32" if name == "fp32" and device != "cpu" and precision.tf32 is not False else name]


def verify(subject: Subject, weights: str) -> Verification:
    batch_size = subject.config.batch_size_of(subject.benchmark)
    while True:
        try:
            return _verify_at(subject, batch_size, weights)
        except WorkerFailed as failure:
            # The kernel's own way of saying out of memory is SIGKILL.
            if batch_size == 1 or not (failure.status == Status.OOM or "SIGKILL" in str(failure)):
                return Verification({"verification": "skipped"}, warning=f"The output could not be verified: {failure}")
            batch_size //= 2


def _verify_at(subject: Subject, batch_size: int, weights: str) -> Verification:
    config = with_options(subject.config, subject.benchmark, batch_size=batch_size)
    file = str(Path(subject.request["cache_dir"], "reference.pt"))

    def ask(op: str, purpose: str, asked: Config) -> Any:
        with subject.worker(purpose) as worker:
            return worker.call(op, **subject.request | {"config": asked.tree()}, file=file)

    ask("save_reference", "the reference output", reference_of(config))
    values = ask("check_output", "verification", config)
    output_tolerance, gradient_tolerance = tolerances_of(config, subject.site.device)
    limits = {"relative_error": ("output", output_tolerance)}
    if subject.benchmark == "train":
        limits = {"loss_error": ("loss", output_tolerance), "relative_error": ("gradient", gradient_tolerance)}
    has_real_input = config.verify.input or (subject.benchmark == "track" and config.tree()["suite"]["track"]["file"])
    stand_ins = [] if has_real_input else ["noise"]
    stand_ins += {
        "random": ["random weights"],
        "partial": ["partly random weights"],
        "factory": ["the factory's weights"],
    }.get(weights, [])
    problem = values.pop("problem")
    values |= {
        "verification": "failed",
        "tolerance": limits["relative_error"][1],
        "verified_batch_size": batch_size,
        "verified_on": " and ".join(stand_ins) or "real input and weights",
    }
    if problem:
        return Verification(values, problem)
    exceeded = {name: limit for name, limit in limits.items() if values[name] > limit[1]}
    if not exceeded:
        return Verification(values | {"verification": "passed"})

    own = ask("check_output", "eager fp32 against itself", reference_of(config))
    values["self_error"] = own["relative_error"]
    for name, (what, tolerance) in exceeded.items():
        if not own["problem"] and values[name] > tolerance + _OWN_NOISE_FACTOR * own[name]:
            return Verification(
                values,
                f"The {what} differs from eager fp32's by a relative error of {values[name]:.2g}, "
                f"and the tolerance is {tolerance:g}.",
            )
    return Verification(
        values | {"verification": "unstable"},
        warning="The model differs from itself between two eager runs, so this setting cannot be verified.",
    )
