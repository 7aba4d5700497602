"""Modes that were left on: gradients and training mode in inference, and anomaly detection."""

from collections.abc import Iterator

from bench_runner.profiling.findings.observed import Saving, Site
from bench_runner.profiling.findings.process import Process, finding
from bench_runner.profiling.profile import Finding

_LEAST_CALLS = 2  # A single call may only check a shape.
_LEAST_UNUSED_PART = 0.1  # of the calls of a line that also trains
_LEAST_SHARE_OF_CALLS = 0.01
_NOT_MEASURED = " Its cost in time was not measured."


def gradients_left_on(process: Process) -> Iterator[Finding]:
    for site in process.observed.sites:
        time_share = process.share(site.time_s) * _unused_part(process, site)
        if time_share < _LEAST_SHARE_OF_CALLS:
            continue
        what = f"{site.name} runs with gradients on, though no backward pass uses them."
        if site.trials.activation_bytes is not None and site.trials.activation_bytes >= 2**20:
            what += f" Each call keeps {site.trials.activation_bytes / 2**20:,.0f} MiB of activations for one."
        fix = "Call it under `with torch.no_grad():`."
        if not process.observed.backward_passes:
            fix = "Call it under `with torch.inference_mode():`, or torch.no_grad()."
        share, remark = _saved(time_share, site.trials.no_grad)
        yield finding("gradients_in_inference", site.place, share, what=what + remark, fix=fix)


def _unused_part(process: Process, site: Site) -> float:
    """Returns the part of a site's calls whose graphs were built in vain."""
    if site.trials.needs_gradients:
        return 0.0
    if site.is_trained:
        unused = site.unused_graphs
        if unused <= _LEAST_CALLS or unused < _LEAST_UNUSED_PART * site.graphs:
            return 0.0
        return unused / site.graphs
    if not site.graphs or site.calls < _LEAST_CALLS:
        return 0.0
    if _is_part_of_training(process, site):
        is_trained_elsewhere = any(other.is_trained for other in process.observed.sites if other.name == site.name)
        if site.takes_graph or (site.gets_gradients and not is_trained_elsewhere):
            return 0.0
    return 1.0


def _is_part_of_training(process: Process, site: Site) -> bool:
    """Returns whether the calls alternate with backward passes, as a teacher's or a generator's do."""
    return site.backward_rounds > max(1, site.calls / 4) and site.backward_rounds > process.observed.backward_passes / 4


def training_mode_left_on(process: Process) -> Iterator[Finding]:
    for site in process.observed.sites:
        part = _inference_part(process, site)
        if not site.is_training or not part:
            continue
        if not site.training_layers and not site.trials.differs_in_eval_mode:
            continue
        # A GAN draws a sample now and then, and by custom with its batch's statistics.
        if process.observed.backward_passes and site.backward_rounds == site.calls and not site.has_dropout:
            continue
        what = f"{site.name} is in training mode during inference, which changes its results"
        if site.training_layers:
            what += f" ({', '.join(site.training_layers)})"
        fix = "Call `.eval()` on it first"
        if process.observed.backward_passes:
            fix += ", and `.train()` before training goes on"
        fix += "."
        if site.has_dropout:
            fix += " If you want Monte Carlo dropout, put just the dropout layers back in training mode."
        share, remark = _saved(process.share(site.time_s) * part, site.trials.eval_mode)
        yield finding("training_mode_in_inference", site.place, share, what=f"{what}.{remark}", fix=fix)


def _inference_part(process: Process, site: Site) -> float:
    """Returns the part of a site's calls that lie outside training. One line may serve training and validation."""
    if site.is_trained:
        has_calls_in_a_row = site.calls >= (1 + _LEAST_UNUSED_PART) * site.backward_rounds
        if has_calls_in_a_row:
            return _unused_part(process, site)
        return 0.0
    if site.calls < _LEAST_CALLS or _is_part_of_training(process, site):
        return 0.0
    return 1.0


def anomaly_detection(process: Process) -> Iterator[Finding]:
    for site in process.observed.sites:
        if not site.detects_anomalies or not site.graphs:
            continue
        place = process.find_call(r"[\w.]*(detect_anomaly\((?!False)|Trainer\(.*detect_anomaly=(?!False))")
        share, remark = _saved(process.site_share(site), site.trials.no_anomaly_detection)
        what = f"Anomaly detection is on: each operator records a traceback, and each gradient is checked.{remark}"
        fix = "Turn it off, except while you look for a NaN."
        yield finding("anomaly_detection", place or site.place, share, what=what, fix=fix)


def _saved(share: float, saving: Saving | None) -> tuple[float, str]:
    """Returns the share that the fix saves, and what to say if that is unknown."""
    if saving is None:
        return 0.0, _NOT_MEASURED
    return share * saving.median, ""
