"""Checks an experiment's results against those of eager fp32, and finds out whether that check could have failed."""

import math
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from bench_runner.config.baseline import at_batch, reference_of, variant_of
from bench_runner.config.config import NOISE, Config
from bench_runner.config.variants import first_values, typed, worth_naming
from bench_runner.core.columns import Figures
from bench_runner.protocol import (
    OTHER_SEEDS,
    OTHER_TORCH_SEED,
    Build,
    Findings,
    LayerSensitivity,
    OutputComparison,
    Overlap,
    Requests,
    Trial,
)
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import OTHER_STATISTICS, Cause, Status, is_failure
from bench_runner.store.settings import is_untrained
from bench_runner.verify.checks.limits import INT8_TOLERANCE, TaskLimits, limits_of
from bench_runner.verify.judging import Judgement, judge
from bench_runner.verify.loss import LEAST_LABELS, MOST_UPDATE_ROUNDING, ONE_PICTURE

# The relative error that is allowed. docs/reference/verification.md has the evidence.
TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 1e-2, "bf16": 5e-2, "int8": INT8_TOLERANCE}
_STAND_IN_WEIGHTS = {"random": "random weights", "partial": "partly random weights", "factory": "the factory's weights"}
_ALL_KINDS = ("output", "labels", "loss", "gradient", "layer", "state", "update", "awkward")
_HIDDEN = TOLERANCES["fp32"]  # the effect below which no precision's check would see a layer
_MOST_HIDDEN_SHARE = 0.01
_NAMED = 3
_LEAST_WITH_DROPOUT = 0.02  # The gradient's limit where both sides drew alike, since rounding can flip a ReLU.
_LONG_CHUNK = 2 * 44_100

P = ParamSpec("P")
R = TypeVar("R")


class CheckRunner(Protocol):
    def __call__(
        self,
        trial: Trial,
        purpose: str,
        config: Config,
        request: Callable[Concatenate[Requests, Build, str, P], R],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Has a fresh process serve one of verification's requests for that config."""


@dataclass(frozen=True)
class Verification:
    values: Figures
    problem: str | None = None
    warnings: list[str] = field(default_factory=list)
    status: Status = Status.MISMATCH  # if there is a problem


def type_on(config: Config, has_tf32: bool) -> str:
    precision = config.precision
    name = precision.computes_in
    return "tf32" if name == "fp32" and has_tf32 and precision.tf32 is not False else name


def tolerance_of(config: Config, has_tf32: bool) -> float:
    return config.verify.tolerance or TOLERANCES[type_on(config, has_tf32)]


def shares_weights(config: Config, benchmark: str, weights: str) -> bool:
    """Whether a variant takes its first value's. A distilled model is judged on the weights that it was trained to."""
    return weights in _STAND_IN_WEIGHTS and not (config.is_lossy(benchmark) and weights == "factory")


def judged(
    config: Config,
    benchmark: str,
    has_tf32: bool,
    findings: Findings,
    control: Callable[[float, int], Findings],
    tolerance: float,
    widened: Collection[str],
) -> Judgement:
    """`control` gives eager fp32's findings against itself, for a jitter of its weights and a seed."""
    optimize, name = config.optimize, type_on(config, has_tf32)
    # There one seed may give other random numbers, and then a difference is chance's, not the setting's.
    seed = OTHER_TORCH_SEED if name in ("fp16", "bf16") or optimize.channels_last else 0
    if config.suite[benchmark].is_training and not optimize.is_eager:
        seed = OTHER_SEEDS
    return judge(findings, tolerance, name != "fp32", widened, lambda: control(0.0, seed), control)


def widened_kinds(config: Config, benchmark: str) -> list[str]:
    """Through ReLUs and batch statistics, rounding can move a right gradient a thousand times more than an output."""
    if config.verify.tolerance:
        return ["layer", "update", "awkward"]
    return (
        [kind for kind in _ALL_KINDS if kind != "loss"]
        if config.suite[benchmark].is_training
        else ["labels", "awkward"]
    )


def verify(subject: WorkerFactory, measured: Figures) -> Verification:
    def ask(
        trial: Trial,
        purpose: str,
        config: Config,
        request: Callable[Concatenate[Requests, Build, str, P], R],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        with subject.worker(purpose) as worker:
            build = subject.build | {"config": config.plain()}
            if samples := subject.config.sample_set(subject.benchmark):
                build["samples"] = samples
            build["trial"] = trial
            return worker.call(request, build, folder, *args, **kwargs)

    batch_size = subject.config.batch_size_of(subject.benchmark)
    least = 2 if getattr(subject.options, "accumulate", None) else 1
    while True:
        is_halved = batch_size != subject.config.batch_size_of(subject.benchmark)
        config = at_batch(subject.config, subject.benchmark, batch_size) if is_halved else subject.config
        try:
            with tempfile.TemporaryDirectory(dir=subject.build["cache_dir"]) as folder:
                return Check(config, subject.benchmark, measured, ask).run()
        except WorkerFailed as failure:
            if failure.cause == Cause.DATA_DEPENDENT_BRANCH:
                return Verification(
                    {"verification": "failed", "cause": failure.cause}, str(failure), status=Status.UNSUPPORTED
                )
            is_too_large = failure.status == Status.OOM or failure.cause == Cause.KILLED
            if not is_too_large or batch_size // 2 < least:
                return _unverified(failure)
            batch_size //= 2


def _unverified(failure: WorkerFailed) -> Verification:
    """A check that broke is a failure. That eager fp32 does not fit on the device is an answer."""
    values: Figures = {"verification": "skipped"}
    cause = f"The output could not be verified: {failure}"
    if failure.status == Status.OOM:
        return Verification(values, warnings=[cause])
    status = failure.status if is_failure(failure.status) else Status.ERROR
    return Verification(
        values | {"cause": failure.cause}, f"{cause} verify.enabled=false measures it unchecked.", status=status
    )


class Check:
    """Compares on the model's own weights. Where those could hide a fault, it compares on made-up ones too."""

    def __init__(self, config: Config, benchmark: str, measured: Figures, ask: CheckRunner) -> None:
        weights, self._chunk_samples = measured["weights"], measured.get("chunk_samples") or 0
        self._config, self._benchmark, self._ask = config, benchmark, ask
        self._has_tf32 = bool(measured.get("has_tf32"))
        self._reference, self._type = reference_of(config), type_on(config, self._has_tf32)
        self._tolerance, self._stand_in = tolerance_of(config, self._has_tf32), _STAND_IN_WEIGHTS.get(weights)
        self._is_training, self._is_lossy = config.suite[benchmark].is_training, config.is_lossy(benchmark)
        self._is_other_model = self._reference.model != config.model
        self._shares_weights = shares_weights(config, benchmark, weights)
        self._weights, self._is_untrained = weights, is_untrained(measured)
        self._trial: Trial = "usual" if config.verify.stage == "screen" else "awkward"
        self._has_dropout = False
        accumulates = getattr(config.suite[benchmark], "accumulate", None)
        self._has_other_statistics = bool(accumulates and measured.get("batch_norm_layers"))
        self._overlap: Overlap | None = None  # with another model, from the first comparison

    def run(self) -> Verification:
        found = self._by_task() if self._is_lossy else self._by_rounding()
        if self._has_other_statistics:  # however small the difference is on this input
            return Verification(found.values | {"verification": "failed"}, OTHER_STATISTICS)
        if not (changed := variant_of(self._config, self._benchmark)):
            return found
        values, warnings, problem = dict(found.values), list(found.warnings), found.problem
        if self._overlap:
            values["shared_weights"] = self._overlap["share"] * (self._shares_weights or not self._overlap["differing"])
        if self._overlap and self._overlap["differing"] and self._shares_weights and self._weights == "factory":
            warnings.append(
                f"For the check, the variant took the first value's weights in place of {self._overlap['differing']} "
                "of its own. If those are trained ones, give them through model.checkpoint."
            )
        if problem:
            first = {key: first_values(self._config.plain())[key] for key in changed}
            problem = f"Against {typed(worth_naming(first)) or 'the plain step'}: {problem}"
            if not (self._is_training or self._may_differ()):
                problem += " If it is meant to lose some quality, set verify.tolerance, min_snr_db or min_cosine."
        return Verification(values, problem, warnings)

    def _by_task(self) -> Verification:
        """Such a loss depends on the very weights and inputs, so made-up ones would say nothing about it."""
        config, limits = self._config, limits_of(self._config)
        compared = self._against_reference("verification", "usual")
        values = compared["columns"] | self._basis(compared["columns"]) | {"verified_with_made_up_weights": False}
        values["tolerance"] = limits.tolerance if math.isfinite(limits.tolerance) else None
        if problem := limits.shortfall(compared):
            return Verification(values | {"verification": "failed"}, problem)
        if not self._may_differ():
            return self._by_rounding()
        if (source := config.sample_sources(self._benchmark)[1]) == NOISE:
            warning = "Its loss was checked only on noise, so it is never recommended. Give data or verify.input."
            return Verification(values | {"verification": "noise_only"}, warnings=[warning])
        if self._is_untrained:
            warning = "Untrained weights do not show what it costs in quality. Give model.checkpoint."
            return Verification(values | {"verification": "blind"}, warnings=[warning])
        if config.verify.stage == "screen":
            return Verification(values | {"verification": "screened"})
        judgement = Judgement({"output": _HIDDEN})
        found = self._by_what_was_seen(values, self._survey(may_change=False)["layers"], judgement, judgement)
        doubts = list(self._doubts(values, source, limits))
        if doubts and found.values["verification"] == "passed":
            found.values["verification"] = "partial"
        return Verification(found.values, warnings=found.warnings + doubts)

    def _may_differ(self) -> bool:
        """By more than rounding. A limit on labels alone allows that only to int8 and to other weights."""
        config, overlap = self._config, self._overlap
        if config.precision.quantize:
            return True
        if not (self._is_lossy and variant_of(config, self._benchmark)):
            return False
        has_other_weights = bool(overlap and (overlap["differing"] or not overlap["is_whole"]))
        return has_other_weights or bool(
            config.verify.tolerance or config.verify.min_snr_db or config.verify.min_cosine
        )

    def _doubts(self, values: Figures, source: str, limits: TaskLimits) -> Iterator[str]:
        model = self._config.model
        if source == "verify.input" and self._config.verifies_on_a_picture:
            yield "It was checked on views of one picture. Give data, for a loss that holds for other pictures."
        elif limits.min_agreement and values["verified_classes"] == 1:
            yield "All samples have one label, so their agreement says little. Give data of several classes."
        elif limits.min_agreement and model.task_name == "classification" and values["verified_items"] < LEAST_LABELS:
            yield f"Only {values['verified_items']} labels were compared. Give data with {2 * LEAST_LABELS} or more."

    def _against_reference(self, purpose: str, trial: Trial) -> OutputComparison:
        self._ask(trial, "the reference output", self._reference, Requests.reference, self._type != "fp32")
        if not self._is_other_model:
            return self._ask(trial, purpose, self._config, Requests.check)
        shares = self._shares_weights or self._overlap is not None
        compared = self._ask(trial, purpose, self._config, Requests.check_variant, shares)
        self._overlap = self._overlap or compared["overlap"]
        return compared

    def _by_rounding(self) -> Verification:
        own_columns, own = self._compare("verification", self._tolerance, widened_kinds(self._config, self._benchmark))
        values = own_columns | self._basis(own_columns) | self._limit_of(own)
        if own.own:
            values["self_error"] = _headline_error(own.own)
        if ended := _ended_by(own, values):
            return ended
        if self._config.verify.stage == "screen":
            return Verification(values | {"verification": "screened"})

        # Made-up weights mean the same to another model only if it has just the same ones.
        overlap = self._overlap
        may_change = not overlap or (overlap["is_whole"] and (self._shares_weights or not overlap["differing"]))
        survey, last = self._survey(may_change), own
        values["verified_with_made_up_weights"] = survey["is_changed"]
        if survey["is_changed"]:
            columns, last = self._compare("made-up weights", max(self._tolerance, TOLERANCES[self._type]), _ALL_KINDS)
            if self._type == "fp16" and "holds NaN" in (last.problem or ""):
                warning = "The model's own weights may hide a fault, and made-up ones overflow in fp16."
                return Verification(values | {"verification": "partial"}, warnings=[warning])
            shown = dict.fromkeys(own_columns) | columns | self._limit_of(last)
            if ended := _ended_by(last, values | shown, "With made-up weights, under which more of the model shows: "):
                return ended
        if self._has_dropout and (ended := self._by_randomness(values, last)):
            return ended
        return self._by_what_was_seen(values, survey["layers"], own, last)

    def _by_randomness(self, values: Figures, judgement: Judgement) -> Verification | None:
        """The comparisons so far had dropout off. This one adds a column, and returns a failure if there is one."""
        found = self._against_reference("its randomness", "dropout")["randomness"]
        error, problem = found["gradient_error"], found["problem"]
        values["randomness"] = "by amount" if error is None else "exactly"
        if error is not None and error > (limit := max(2 * judgement.limits["gradient"], _LEAST_WITH_DROPOUT)):
            problem = f"the outputs agree, but the gradient differs by {error:.2g}, and {limit:.2g} is allowed"
        return Verification(values | {"verification": "failed"}, f"With dropout on, {problem}.") if problem else None

    def _limit_of(self, judgement: Judgement) -> dict[str, float | None]:
        limit = judgement.limits.get("gradient", self._tolerance)
        return {"tolerance": limit if math.isfinite(limit) else None}

    def _basis(self, columns: Figures) -> Figures:
        has_samples = "verified_items" in columns or not self._is_training
        is_real = self._config.verify.input or self._config.suite[self._benchmark].has_real_input
        is_real = is_real or self._config.model.has_real_example
        is_real = is_real or (self._config.data.is_real and has_samples)
        stand_ins = [None if is_real else "noise", self._stand_in]
        if "verified_items" in columns and self._config.verifies_on_a_picture:
            stand_ins[0] = ONE_PICTURE
        return {
            "verified_batch_size": self._config.batch_size_of(self._benchmark),
            "verified_on": " and ".join(filter(None, stand_ins)) or "real input and weights",
        }

    def _compare(self, purpose: str, tolerance: float, widened: Collection[str]) -> tuple[Figures, Judgement]:
        def control(jitter_share: float, seed: int) -> Findings:
            return self._ask(
                self._trial, "eager fp32 against itself", self._reference, Requests.check, jitter_share, seed
            )["findings"]

        compared = self._against_reference(purpose, self._trial)
        self._has_dropout |= compared["has_dropout"]
        judgement = judged(
            self._config, self._benchmark, self._has_tf32, compared["findings"], control, tolerance, widened
        )
        return compared["columns"], judgement

    def _survey(self, may_change: bool) -> LayerSensitivity:
        def at(config: Config) -> LayerSensitivity:
            return self._ask(
                "usual",
                "what the check can see",
                config,
                Requests.survey,
                self._tolerance,
                bool(self._stand_in),
                may_change,
            )

        if smaller := self._smaller_input():
            try:
                return at(self._reference.with_options(self._benchmark, **smaller))
            except WorkerFailed as failure:
                if failure.status != Status.ERROR:  # which may be a model that takes only its own sizes
                    raise
        return at(self._reference)

    def _smaller_input(self) -> dict[str, int | str]:
        """A layer shows in a small input as it does in a large one, and a survey takes dozens of calls."""
        config = self._config
        smaller: dict[str, int | str] = {"batch_size": 2} if config.batch_size_of(self._benchmark) > 2 else {}
        is_audio = config.verify.stage and config.model.task_name == "separation"
        if is_audio and self._chunk_samples > _LONG_CHUNK:
            smaller["chunk_size"] = "1s"
        return {} if self._is_training else smaller

    def _by_what_was_seen(
        self, values: Figures, layers: dict[str, list[float]], own: Judgement, last: Judgement
    ) -> Verification:
        """With trained weights, a layer that shows too little to be checked also matters too little to do harm."""
        limit = max(
            [limit for name, limit in last.limits.items() if name.startswith("output")] or [last.limits["loss"]]
        )
        unseen = [name for name, (effect, _) in layers.items() if effect <= (limit if self._stand_in else _HIDDEN)]
        hidden = [name for name in unseen if layers[name][0] <= _HIDDEN]
        unchecked = [name for name in last.unchecked if name in own.unchecked or name not in own.limits]

        def share(names: list[str]) -> float:
            return sum(layers[name][1] for name in names) / max(1, sum(size for _, size in layers.values()))

        values |= {"verified_share": 1 - share(unseen), "unseen_layers": unseen or None}
        verdict, warnings = "passed", []
        if unseen:
            faintest = _some(sorted(unseen, key=lambda name: layers[name][0]))
            verdict = "blind" if self._stand_in and share(hidden) > _MOST_HIDDEN_SHARE else "partial"
            warnings.append(
                f"The check cannot see {len(unseen)} of {len(layers)} layers, "
                f"which hardly change the output: {faintest}."
                + " Trained weights would settle it: give model.checkpoint."
                * bool(self._stand_in)
            )
        if (rounding := values.get("update_rounding") or 0) > MOST_UPDATE_ROUNDING:
            verdict = "partial" if verdict == "passed" else verdict
            warnings.append(f"bf16 weights are too coarse for these updates, and change them by {rounding:.0%}.")
        if "gradient" in unchecked:
            verdict = "blind" if verdict == "blind" else "loss_only"
            warnings.append("The gradients were not verified: rounding alone changes them too much in this model.")
        elif unchecked:
            verdict = "partial" if verdict == "passed" else verdict
            warnings.append(f"Rounding alone changes these too much to check them: the {_some(unchecked)}.")
        return Verification(values | {"verification": verdict}, warnings=warnings)


def _ended_by(judgement: Judgement, values: Figures, preface: str = "") -> Verification | None:
    if judgement.problem:
        return Verification(values | {"verification": "failed"}, preface + judgement.problem)
    if judgement.is_unstable:
        warning = (
            "The model differs from itself between two eager runs, or draws other random numbers in this setting, "
            "so it cannot be verified."
        )
        return Verification(values | {"verification": "unstable"}, warnings=[warning])
    return None


def _headline_error(findings: Findings) -> float | None:
    errors = [one["error"] for one in findings.values() if one["kind"] in ("output", "labels")]
    error = findings["gradient"]["error"] if "gradient" in findings else max(errors)
    return error if math.isfinite(error) else None


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)
