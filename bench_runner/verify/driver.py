"""The driver of verification: runs a candidate and its reference in fresh workers, and judges how they differ.

A row's check and an export's proof both go through it. They choose the two sides, the trials and the tolerances.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from bench_runner.config.config import Config
from bench_runner.protocol import (
    OTHER_SEEDS,
    OTHER_TORCH_SEED,
    Build,
    FindingKind,
    Findings,
    LayerSensitivity,
    OutputComparison,
    Overlap,
    Requests,
    Trial,
)
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.verify.judging import Judgement, judge
from bench_runner.verify.tolerances import compute_type, widened_kinds

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Side:
    """One side of a comparison: where its workers come from, and what they build."""

    factory: WorkerFactory
    build: Build
    label: str | None = None  # what the log calls its workers, in place of each request's purpose

    def with_config(self, config: Config) -> "Side":
        return replace(self, build=self.build | {"config": config.plain()})


@dataclass
class Driver:
    """Compares a candidate with a reference. Each request gets a fresh worker, and may raise WorkerFailed."""

    config: Config  # the setting whose results are in question
    benchmark: str
    has_tf32: bool
    reference: Side
    candidate: Side
    folder: str  # carries the weights and the reference's outputs from one worker to the next
    is_other_model: bool = False  # whether the candidate is a variant with another module than the reference's
    shares_weights: bool = False  # whether it then takes those of the reference's weights that fit
    reuses_reference: bool = False  # whether the folder may hold the reference's outputs, from an earlier probe
    overlap: Overlap | None = None  # between the two models' weights, from the first comparison

    @property
    def compute_type(self) -> str:
        return compute_type(self.config, self.has_tf32)

    @property
    def is_rounded(self) -> bool:
        """Whether the candidate computes in less than fp32."""
        return self.compute_type != "fp32"

    def compare(self, trial: Trial, purpose: str = "verification") -> OutputComparison:
        """Runs the reference and then the candidate, and returns how their results differ."""
        recorded = Path(self.folder, f"{trial}.recorded")
        if not (self.reuses_reference and recorded.exists()):
            self._ask(self.reference, trial, "the reference output", Requests.reference, self.is_rounded)
        if self.reuses_reference:
            recorded.touch()
        if not self.is_other_model:
            return self._ask(self.candidate, trial, purpose, Requests.check)
        # A later comparison may be on synthetic weights, which both sides must have.
        shares_weights = self.shares_weights or self.overlap is not None
        compared = self._ask(self.candidate, trial, purpose, Requests.check_variant, shares_weights)
        if self.overlap is None:
            self.overlap = compared["overlap"]
        return compared

    def use_few_samples(self) -> None:
        """Has later comparisons take only a few of the samples, if they take any."""
        if "samples" in self.reference.build:
            self.reference = replace(self.reference, build=self.reference.build | {"samples": "few"})
            self.candidate = replace(self.candidate, build=self.candidate.build | {"samples": "few"})

    def judge(
        self, findings: Findings, trial: Trial, tolerance: float, widened: Collection[FindingKind] | None = None
    ) -> Judgement:
        """Judges the findings of the latest comparison. If any is too large, the reference is run against itself.

        `widened` takes the place of the config's `widened_kinds`.
        """

        def against_itself(jitter_share: float, seed: int) -> Findings:
            compared = self._ask(self.reference, trial, "eager fp32 against itself", Requests.check, jitter_share, seed)
            return compared["findings"]

        if widened is None:
            widened = widened_kinds(self.config, self.benchmark)
        return judge(
            findings,
            tolerance,
            is_rounded=self.is_rounded,
            widened=widened,
            repeat=lambda: against_itself(0.0, self._seed_of_repeat()),
            jittered=against_itself,
        )

    def layer_sensitivity(
        self, config: Config, tolerance: float, may_amplify: bool, may_change: bool
    ) -> LayerSensitivity:
        """Returns how much each layer shows in the reference's output, built from that config.

        With `may_change`, later comparisons may be on synthetic weights under which more layers show.
        """
        side = self.reference.with_config(config)
        purpose = "what the check can see"
        return self._ask(side, "usual", purpose, Requests.layer_sensitivity, tolerance, may_amplify, may_change)

    def first_differing_layer(self, tolerance: float) -> str | None:
        """Returns the first layer whose output is off by more than the tolerance, on the latest comparison's inputs.

        None if there is none. The candidate is then built once more, as a program that returns its layers' outputs.
        """
        purpose = "the first layer that differs"
        self._ask(self.reference, "usual", purpose, Requests.reference_layers)
        for errors in self._ask(self.candidate, "usual", purpose, Requests.layer_errors):
            for output, error in errors.items():
                if error > tolerance:
                    return output.rsplit("#", 2)[0]
        return None

    def _seed_of_repeat(self) -> int:
        """In some settings one seed gives other random numbers. A difference is then chance's, not the setting's."""
        optimize = self.config.optimize
        if self.config.suite[self.benchmark].is_training and not optimize.is_eager:
            return OTHER_SEEDS
        if self.compute_type in ("fp16", "bf16") or optimize.channels_last:
            return OTHER_TORCH_SEED
        return 0

    def _ask(
        self,
        side: Side,
        trial: Trial,
        purpose: str,
        request: Callable[Concatenate[Requests, Build, str, P], R],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        with side.factory.worker(side.label or purpose) as worker:
            return worker.call(request, side.build | {"trial": trial}, self.folder, *args, **kwargs)
