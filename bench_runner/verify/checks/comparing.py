"""Compares what a candidate and the reference recorded."""

import math

from bench_runner.protocol import Findings, OutputComparison
from bench_runner.verify.checks.awkward_inputs import REPEATS, ZEROS
from bench_runner.verify.checks.boxes import box_columns, has_boxes, in_matching_order
from bench_runner.verify.checks.difference import Difference
from bench_runner.verify.checks.findings import difference_of_calls, error_columns, finding_of
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs, Values
from bench_runner.verify.checks.task_measures import agreement_columns, distance_columns
from bench_runner.verify.checks.training import compare_training, whole_gradient
from bench_runner.verify.checks.words import word_columns

_FAINT = 0.1  # of an output's usual size. On an awkward input it may vanish, and then its rounding would seem large.
_DETECTIONS = "list of detections"


def compare_outputs(
    candidate: RecordedOutputs, reference: RecordedOutputs, task: str, has_samples: bool = False
) -> OutputComparison:
    """Returns a finding for each thing that was recorded, and the row's columns.

    `has_samples` adds the measures of every task, which a user may judge by.
    """
    if not any(value.numel() for value in reference.results()):
        raise ValueError("The model's result holds no numbers to compare.")
    if reference.has_nan():
        raise ValueError("Even in eager fp32, the result holds NaN on the verification input.")

    outputs = _by_reference_names(candidate.outputs, reference.outputs)
    actual, expected, unmatched = in_matching_order(outputs, reference.outputs)
    differences = _differences(actual, expected)
    findings = {
        f"output {name}".strip(): finding_of("labels" if difference.is_discrete else "output", difference)
        for name, difference in differences.items()
    }
    if unmatched:
        findings[_DETECTIONS] = finding_of("labels", unmatched)
    # The columns go by the numbers. Only a model that returns nothing else has them from its labels.
    headline = [difference for difference in differences.values() if not difference.is_discrete]
    headline = headline or list(differences.values())

    if reference.losses:
        training_findings, columns = compare_training(candidate, reference, headline)
        findings |= training_findings
    else:
        findings |= _worst_call_findings(differences)
        columns = error_columns(headline)
        worst_calls = [difference.worst_call() for difference in headline]
        if columns and any(worst_calls):
            columns["worst_call_error"] = max(call.error for call in worst_calls if call)
        is_detector = has_boxes(reference.outputs)
        if is_detector:
            columns |= box_columns(outputs, reference.outputs)
        main = reference.main
        if reference.texts:
            columns |= word_columns(candidate.texts, reference.texts)
        elif main is not None and not differences[main].obstacle:
            columns |= distance_columns(task, actual[main], expected[main], has_samples)
            if not is_detector:
                columns |= agreement_columns(
                    task,
                    name=main,
                    candidate=actual[main],
                    reference=expected[main],
                    attention_masks=reference.attention_masks,
                    has_samples=has_samples,
                )
        if any(difference.is_discrete and difference.unequal for difference in differences.values()):
            columns["label_gap"] = 1.0

    for name, recorded in reference.awkward.items():
        if name in candidate.awkward:
            findings |= _awkward_findings(name, candidate.awkward[name], recorded, differences)
    return {"findings": findings, "columns": {name: value for name, value in columns.items() if math.isfinite(value)}}


def _worst_call_findings(differences: dict[str, Difference]) -> Findings:
    """Returns each output's worst call, since a fault at one size would vanish in the norm over all calls."""
    findings: Findings = {}
    for name, difference in differences.items():
        worst = difference.worst_call()
        if worst:
            output = f"output {name}".strip()
            findings[f"{output} of the worst call"] = finding_of("call", worst)
    return findings


def _awkward_findings(
    input_name: str, candidate: RecordedOutputs, reference: RecordedOutputs, usual: dict[str, Difference]
) -> Findings:
    """Returns the findings on one awkward input. `usual` has each output's difference on the usual ones."""
    findings: Findings = {}
    outputs = _by_reference_names(candidate.outputs, reference.outputs)
    actual, expected, unmatched = in_matching_order(outputs, reference.outputs)
    differences = _differences(actual, expected)
    if unmatched:
        differences[_DETECTIONS] = unmatched
    for name, difference in differences.items():
        if difference.is_discrete and input_name in (ZEROS, REPEATS):  # which are full of exact ties
            continue
        if name in usual and usual[name].count:
            least_energy = _FAINT**2 * usual[name].energy * difference.count / usual[name].count
            difference.energy = max(difference.energy, least_energy)
        result = f"result {name}".strip()
        findings[f"{result} for {input_name}"] = finding_of("awkward", difference)
    if reference.losses:
        findings[f"gradient for {input_name}"] = finding_of("awkward", whole_gradient(candidate, reference))
    return findings


def _differences(candidate: Values, reference: Values) -> dict[str, Difference]:
    """Returns the difference of each output that either side has."""
    return {name: difference_of_calls(candidate.get(name), reference.get(name)) for name in reference | candidate}


def _by_reference_names(candidate: Values, reference: Values) -> Values:
    """Returns the candidate's outputs under the reference's names. A trace returns a plain tuple for a named one."""
    if len(candidate) == len(reference) and candidate.keys() != reference.keys():
        return dict(zip(reference, candidate.values(), strict=True))
    return candidate
