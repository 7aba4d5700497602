"""The steps of one row's check: which comparisons it makes, and what each one's result means."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import cast

from bench_runner.config.baseline import reference_of, variant_of
from bench_runner.config.config import NOISE, Config
from bench_runner.config.variants import as_typed, first_values, without_unset_step_settings
from bench_runner.core.row import Row
from bench_runner.protocol import FindingKind, LayerSensitivity, OutputComparison, Trial
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import OTHER_STATISTICS, Status
from bench_runner.store.settings import is_untrained
from bench_runner.verify.basis import Basis, are_stand_ins, shares_weights
from bench_runner.verify.checks.limits import TaskLimits, limits_of
from bench_runner.verify.coverage import grade_coverage
from bench_runner.verify.driver import Driver, Side
from bench_runner.verify.judging import GRADIENT, Judgement
from bench_runner.verify.loss import LEAST_LABELS
from bench_runner.verify.result import Verification
from bench_runner.verify.texts import has_few_texts, text_problem
from bench_runner.verify.tolerances import ALL_KINDS, TOLERANCES, tolerance_of

_LEAST_WITH_DROPOUT = 0.02  # The gradient's limit where both sides drew alike, since rounding can flip a ReLU.
_LONG_CHUNK_SAMPLES = 2 * 44_100
_UNTRAINED = "Untrained weights do not show what it costs in quality. Give model.checkpoint."


class Check:
    """Compares on the model's own weights. Where those could hide a fault, it compares on synthetic ones too."""

    def __init__(self, factory: WorkerFactory, config: Config, row: Row, folder: str) -> None:
        """`config` is the factory's, perhaps with a smaller batch. `row` has what the measurement found so far."""
        benchmark = factory.benchmark
        has_tf32 = bool(row.get("has_tf32"))
        self._config = config
        self._benchmark = benchmark
        self._row = row
        self._reference = reference_of(config)
        self._tolerance = tolerance_of(config, has_tf32)
        self._has_stand_in_weights = are_stand_ins(row["weights"])
        self._is_training = config.suite[benchmark].is_training
        self._judges_words = config.suite[benchmark].generates and config.suite[benchmark].replays_calls
        self._is_screening = config.verify.stage == "screen"
        self._has_dropout = False  # that a comparison switched off

        build = factory.build
        samples = factory.config.sample_set(benchmark)
        if samples:
            build["samples"] = samples
        side = Side(factory, build)
        self._driver = Driver(
            config=config,
            benchmark=benchmark,
            has_tf32=has_tf32,
            reference=side.with_config(self._reference),
            candidate=side.with_config(config),
            folder=folder,
            is_other_model=self._reference.model != config.model,
            shares_weights=shares_weights(config, benchmark, row["weights"]),
            reuses_reference=self._is_screening,
        )

    def run(self) -> Verification:
        if self._judges_words:
            verification = self._by_words()
        elif self._config.is_lossy(self._benchmark):
            verification = self._by_task_limits()
        else:
            verification = self._by_rounding()
        accumulates = getattr(self._config.suite[self._benchmark], "accumulate", None)
        if accumulates and self._row.get("batch_norm_layers"):  # however small the difference is on this input
            return Verification("failed", verification.figures, OTHER_STATISTICS)
        changed_keys = variant_of(self._config, self._benchmark)
        if changed_keys:
            return self._as_variant(verification, changed_keys)
        return verification

    def _by_rounding(self) -> Verification:
        """Checks a setting that should give eager fp32's results, but for rounding."""
        compared, first = self._compare_and_judge("verification", self._tolerance)
        figures = self._figures_of(compared) | self._tolerance_column(first)
        if first.self_findings:
            figures["self_error"] = first.self_error
        if first.failed or first.is_unstable:
            return self._with_differing_layer(_not_passed(first, figures), self._tolerance)
        if self._is_screening:
            return Verification("screened", figures)
        if self._judges_words and (not self._has_stand_in_weights or text_problem(figures, self._config)):
            return Verification("passed", figures)  # A layer that changes neither logits nor words does no harm.

        sensitivity = self._layer_sensitivity(may_change=self._can_share_synthetic_weights())
        figures["verified_with_made_up_weights"] = sensitivity["is_changed"]
        last = first
        if sensitivity["is_changed"]:
            tolerance = max(self._tolerance, TOLERANCES[self._driver.compute_type])
            if self._config.verify.stage:  # A fault in a hidden layer shows in a few samples as in all.
                self._driver.use_few_samples()
            on_synthetic, last = self._compare_and_judge("made-up weights", tolerance, ALL_KINDS)
            if self._driver.compute_type == "fp16" and last.failed_by_nan:
                warning = "The model's own weights may hide a fault, and made-up ones overflow in fp16."
                return Verification("partial", figures, warnings=[warning])
            if last.failed or last.is_unstable:
                # The row shows the figures of the comparison that ended its check, and none of the first one's.
                shown = cast(Row, dict.fromkeys(compared["columns"]) | on_synthetic["columns"])
                preface = "With made-up weights, under which more of the model shows: "
                verification = _not_passed(last, figures | shown | self._tolerance_column(last), preface)
                return self._with_differing_layer(verification, tolerance)

        if self._has_dropout:
            columns, problem = self._check_randomness(last)
            figures |= columns
            if problem:
                return Verification("failed", figures, f"With dropout on, {problem}.")
        return grade_coverage(
            figures,
            sensitivity["layers"],
            self._has_stand_in_weights,
            output_limit=last.output_limit,
            unchecked=[name for name in last.unchecked if name in first.unchecked or name not in first.limits],
        )

    def _by_words(self) -> Verification:
        """Checks free decoding: the logits along a forced sequence, and then the texts."""
        config = self._config
        is_other_computation = self._driver.is_rounded or self._driver.is_other_model
        if config.precision.quantize or (config.verify.max_wer and is_other_computation):
            verification = self._by_words_alone()
        else:
            verification = self._by_rounding()
        problem = text_problem(verification.figures, config)
        if problem:
            return Verification("failed", verification.figures, problem)
        return verification

    def _by_words_alone(self) -> Verification:
        """Checks a setting whose logits may differ by more than rounding. Only a typed tolerance holds for them."""
        compared = self._driver.compare("usual")
        figures = self._figures_of(compared)
        figures["verified_with_made_up_weights"] = False
        figures["tolerance"] = self._config.verify.tolerance
        problem = TaskLimits(tolerance=figures["tolerance"] or math.inf).missed_by_numbers(compared["findings"])
        if problem:
            return Verification("failed", figures, problem)
        if is_untrained(self._row):
            return Verification("blind", figures, warnings=[_UNTRAINED])
        if self._is_screening:
            return Verification("screened", figures)
        if has_few_texts(figures):
            warning = f"Only {figures['verified_texts']} texts of {figures['verified_words']} words were compared."
            return Verification("partial", figures, warnings=[f"{warning} Give more input."])
        return Verification("passed", figures)

    def _by_task_limits(self) -> Verification:
        """Checks a setting that may lose some quality.

        Such a loss depends on the very weights and inputs, so synthetic ones would say nothing about it.
        """
        limits = limits_of(self._config)
        compared = self._driver.compare("usual")
        figures = self._figures_of(compared)
        figures["verified_with_made_up_weights"] = False
        figures["tolerance"] = _if_finite(limits.tolerance)
        problem = limits.shortfall(compared)
        if problem:
            return self._with_differing_layer(Verification("failed", figures, problem), self._tolerance)
        if not self._may_differ():
            return self._by_rounding()

        _, sample_source = self._config.sample_sources(self._benchmark)
        if sample_source == NOISE:
            warning = "Its loss was checked only on noise, so it is never recommended. Give data or verify.input."
            return Verification("noise_only", figures, warnings=[warning])
        if is_untrained(self._row):
            return Verification("blind", figures, warnings=[_UNTRAINED])
        if self._is_screening:
            return Verification("screened", figures)

        layers = self._layer_sensitivity(may_change=False)["layers"]
        graded = grade_coverage(figures, layers, self._has_stand_in_weights)
        doubt = self._doubt_about_samples(figures, sample_source, limits)
        if not doubt:
            return graded
        if graded.outcome == "passed":
            graded = replace(graded, outcome="partial")
        return replace(graded, warnings=[*graded.warnings, doubt])

    def _with_differing_layer(self, verification: Verification, tolerance: float) -> Verification:
        """Adds to a mismatch the first layer whose output differs, where that can be found out."""
        config = self._config
        # A search has no time to explain what it drops. Outside eager mode, int8 would be another quantization.
        is_quantized_anew = config.precision.quantize and not config.optimize.is_eager
        if not verification.problem or self._is_screening or is_quantized_anew or self._judges_words:
            return verification
        try:
            layer = self._driver.first_differing_layer(tolerance)
        except WorkerFailed:  # The mismatch stands, whatever keeps the layers from being watched.
            return verification
        if layer is None:
            return verification
        return replace(
            verification,
            figures=verification.figures | {"first_differing_layer": layer},
            problem=f"{verification.problem} The first layer that differs is {layer}.",
        )

    def _as_variant(self, verification: Verification, changed_keys: Collection[str]) -> Verification:
        """Adds what a variant shared with its first value, and names that value in a problem."""
        figures = verification.figures.copy()
        warnings = list(verification.warnings)
        overlap = self._driver.overlap
        if overlap:
            took_weights = self._driver.shares_weights
            figures["shared_weights"] = overlap["share"]
            if overlap["differing"] and not took_weights:
                figures["shared_weights"] = 0.0
            if overlap["differing"] and took_weights and self._row["weights"] == "factory":
                warnings.append(
                    f"For the check, the variant took the first value's weights in place of {overlap['differing']} "
                    "of its own. If those are trained ones, give them through model.checkpoint."
                )
        problem = verification.problem
        if problem:
            values = first_values(self._config.plain())
            original = as_typed(without_unset_step_settings({key: values[key] for key in changed_keys}))
            problem = f"Against {original or 'the plain step'}: {problem}"
            if not (self._is_training or self._judges_words or self._may_differ()):
                problem += " If it is meant to lose some quality, set verify.tolerance, min_snr_db or min_cosine."
        return Verification(verification.outcome, figures, problem, warnings)

    def _compare_and_judge(
        self, purpose: str, tolerance: float, widened: Collection[FindingKind] | None = None
    ) -> tuple[OutputComparison, Judgement]:
        trial: Trial = "usual" if self._is_screening else "awkward"
        compared = self._driver.compare(trial, purpose)
        self._has_dropout |= compared["has_dropout"]
        return compared, self._driver.judge(compared["findings"], trial, tolerance, widened)

    def _check_randomness(self, judgement: Judgement) -> tuple[Row, str | None]:
        """Compares with dropout on, which the other comparisons switch off. Returns a column and any problem."""
        randomness = self._driver.compare("dropout", "its randomness")["randomness"]
        error = randomness["gradient_error"]
        problem = randomness["problem"]
        if error is None:
            return {"randomness": "by amount"}, problem
        limit = max(2 * judgement.limits[GRADIENT], _LEAST_WITH_DROPOUT)
        if error > limit:
            problem = f"the outputs agree, but the gradient differs by {error:.2g}, and {limit:.2g} is allowed"
        return {"randomness": "exactly"}, problem

    def _layer_sensitivity(self, may_change: bool) -> LayerSensitivity:
        """Measures how much each layer shows, on a smaller input if the model takes one."""

        def measure(config: Config) -> LayerSensitivity:
            return self._driver.layer_sensitivity(
                config, self._tolerance, may_amplify=self._has_stand_in_weights, may_change=may_change
            )

        smaller = self._smaller_input()
        if smaller:
            try:
                return measure(self._reference.with_options(self._benchmark, **smaller))
            except WorkerFailed as failure:
                if failure.status != Status.ERROR:  # which may be a model that takes only its own sizes
                    raise
        return measure(self._reference)

    def _smaller_input(self) -> dict[str, int | str]:
        """Returns the options for a small input. A layer shows there as in a large one, over dozens of calls."""
        if self._is_training or self._judges_words:
            return {}
        options: dict[str, int | str] = {}
        if self._config.batch_size_of(self._benchmark) > 2:
            options["batch_size"] = 2
        tunes_a_separator = self._config.verify.stage and self._config.model.task_name == "separation"
        if tunes_a_separator and (self._row.get("chunk_samples") or 0) > _LONG_CHUNK_SAMPLES:
            options["chunk_size"] = "1s"
        return options

    def _can_share_synthetic_weights(self) -> bool:
        """Synthetic weights mean the same to another model only if it has just the same weights."""
        overlap = self._driver.overlap
        if overlap is None:
            return True
        return overlap["is_whole"] and (self._driver.shares_weights or not overlap["differing"])

    def _may_differ(self) -> bool:
        """Whether the results may differ by more than rounding.

        A limit on labels alone allows that only to int8 and to other weights.
        """
        config = self._config
        if config.precision.quantize:
            return True
        if not (config.is_lossy(self._benchmark) and variant_of(config, self._benchmark)):
            return False
        overlap = self._driver.overlap
        if overlap and (overlap["differing"] or not overlap["is_whole"]):
            return True
        return bool(config.verify.tolerance or config.verify.min_snr_db or config.verify.min_cosine)

    def _doubt_about_samples(self, figures: Row, sample_source: str, limits: TaskLimits) -> str | None:
        """Returns a warning if the samples were too few or too alike to show a loss."""
        if sample_source == "verify.input" and self._config.verifies_on_a_picture:
            return "It was checked on views of one picture. Give data, for a loss that holds for other pictures."
        if not limits.min_agreement:
            return None
        if figures.get("verified_classes") == 1:
            return "All samples have one label, so their agreement says little. Give data of several classes."
        count = figures.get("verified_items") or 0
        if self._config.model.task_name == "classification" and count < LEAST_LABELS:
            return f"Only {count} labels were compared. Give data with {2 * LEAST_LABELS} or more."
        return None

    def _figures_of(self, compared: OutputComparison) -> Row:
        """Returns a comparison's columns, with those that say what it rests on."""
        figures = cast(Row, dict(compared["columns"]))
        used_samples = "verified_items" in figures
        figures["verified_batch_size"] = self._config.batch_size_of(self._benchmark)
        figures["verified_on"] = str(Basis.of_check(self._config, self._benchmark, self._row["weights"], used_samples))
        return figures

    def _tolerance_column(self, judgement: Judgement) -> Row:
        """In training, `relative_error` is the gradient's, so the tolerance beside it is the gradient's too."""
        return {"tolerance": _if_finite(judgement.limits.get(GRADIENT, self._tolerance))}


def _not_passed(judgement: Judgement, figures: Row, preface: str = "") -> Verification:
    """Returns the outcome of a comparison that failed or was unstable."""
    if judgement.problem:
        return Verification("failed", figures, preface + judgement.problem)
    warning = (
        "The model differs from itself between two eager runs, or draws other random numbers in this setting, "
        "so it cannot be verified."
    )
    return Verification("unstable", figures, warnings=[warning])


def _if_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
