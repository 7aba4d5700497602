"""Checks an experiment's output against that of eager fp32, in workers of their own."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench_runner.experiment.baseline import reference_of, with_options
from bench_runner.experiment.config import Config
from bench_runner.launch.subject import Subject
from bench_runner.launch.workers import WorkerFailed
from bench_runner.status import Status

# The relative error that is allowed. docs/verdicts.md has the evidence.
TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 1e-2, "bf16": 5e-2}
_OWN_NOISE_FACTOR = 3
_JITTER_SHARE, _SENSITIVITY_FACTOR = 0.2, 2
_STAND_IN_WEIGHTS = {"random": "random weights", "partial": "partly random weights", "factory": "the factory's weights"}


@dataclass(frozen=True)
class Verification:
    values: dict[str, Any]  # by column
    problem: str | None = None  # makes the row a mismatch
    warning: str | None = None


def tolerance_of(config: Config, device: str) -> float:
    precision = config.precision
    name: str = precision.autocast or precision.weights
    uses_tf32 = name == "fp32" and device != "cpu" and precision.tf32 is not False
    return config.verify.tolerance or TOLERANCES["tf32" if uses_tf32 else name]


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

    def ask(op: str, purpose: str, asked: Config, **more: Any) -> Any:
        with subject.worker(purpose) as worker:
            return worker.call(op, **subject.request | {"config": asked.tree()}, file=file, **more)

    def control(jitter: float) -> Any:
        return ask("check_output", "eager fp32 against itself", reference_of(config), jitter=jitter)

    ask("save_reference", "the reference output", reference_of(config))
    errors = ask("check_output", "verification", config)
    has_real_input = config.verify.input or (subject.benchmark == "track" and config.tree()["suite"]["track"]["file"])
    stand_ins = filter(None, [None if has_real_input else "noise", _STAND_IN_WEIGHTS.get(weights)])
    basis = {"verified_batch_size": batch_size, "verified_on": " and ".join(stand_ins) or "real input and weights"}
    return _judge(errors | basis, tolerance_of(config, subject.site.device), not config.verify.tolerance, control)


def _judge(values: dict[str, Any], tolerance: float, may_widen: bool, control: Callable[[float], Any]) -> Verification:
    """`control` gives eager fp32's errors against itself, with its weights jittered by that share."""
    values |= {"tolerance": tolerance, "verification": "failed"}
    if problem := values.pop("problem"):
        return Verification(values, problem)
    is_training = "loss_error" in values
    names = {"loss_error": "loss", "relative_error": "gradient"} if is_training else {"relative_error": "output"}
    exceeded = [name for name in names if values[name] > tolerance]
    if not exceeded:
        return Verification(values | {"verification": "passed"})

    own = control(0.0)
    values["self_error"] = own.get("relative_error")
    if own["problem"] or all(
        own[name] > tolerance or values[name] <= _OWN_NOISE_FACTOR * own[name] for name in exceeded
    ):
        warning = "The model differs from itself between two eager runs, so this setting cannot be verified."
        return Verification(values | {"verification": "unstable"}, warning=warning)

    name = exceeded[0]
    # Through ReLUs and batch statistics, rounding can move a correct gradient a thousand times more than the output.
    if names[name] == "gradient" and may_widen and not (jittered := control(_JITTER_SHARE * tolerance))["problem"]:
        values["tolerance"] = tolerance = tolerance + _SENSITIVITY_FACTOR * jittered[name]
        if values[name] <= tolerance < 1:
            return Verification(values | {"verification": "passed"})
        if values[name] <= tolerance:  # which even a gradient of zero would be
            warning = (
                "Only the loss was verified: rounding alone changes this model's gradients too much to check them."
            )
            return Verification(values | {"verification": "loss_only"}, warning=warning)
    return Verification(
        values,
        f"The {names[name]} differs from eager fp32's by a relative error of {values[name]:.2g}, "
        f"and the tolerance is {tolerance:.2g}.",
    )
