"""More threads than the cores, or the work, have room for."""

from collections.abc import Iterator

from bench_runner.core.units import counted
from bench_runner.profiling.findings.observed import Site
from bench_runner.profiling.findings.process import Process, finding
from bench_runner.profiling.profile import Finding

_LEAST_SHARE = 0.25
_LEAST_SHARE_BEYOND_CORES = 0.1
_LEAST_SURE_SAVING = 0.05


def too_many_threads(process: Process) -> Iterator[Finding]:
    observed = process.observed
    sites = [site for site in observed.sites if site.is_on_cpu and site.threads > 1]
    if not sites:
        return
    costliest = max(sites, key=process.site_share)
    share = sum(process.site_share(site) * _saving(site) for site in sites)
    threads = costliest.threads * observed.local_ranks
    place = process.find_call(r"[\w.]*\bset_num_threads\(|os\.environ.*(OMP|MKL)_NUM_THREADS")
    least_share = _LEAST_SHARE
    if threads > observed.cores:
        least_share = _LEAST_SHARE_BEYOND_CORES
    # A setting that far off cannot help, so it is reported whatever it costs.
    is_mistake = place is not None and threads > 2 * observed.cores
    if share < least_share and not is_mistake:
        return
    fewer = costliest.trials.threads or max(1, observed.cores // observed.local_ranks)
    what = _setting(process, costliest.threads)
    if _saving(costliest) > 0:
        what += f" With {fewer}, {costliest.name} took {1 - _saving(costliest):.0%} of the time."
    fix = f"Call torch.set_num_threads({fewer})."
    if place is not None and "_NUM_THREADS" in process.code(place):
        fix = f"Set it to {fewer}."
    elif place is None:
        fix = f"Call torch.set_num_threads({fewer}) at the start, or run with OMP_NUM_THREADS={fewer}."
    yield finding("too_many_threads", place or costliest.place, share, what=what, fix=fix)


def _setting(process: Process, threads: int) -> str:
    observed = process.observed
    text = f"PyTorch runs {threads} threads"
    if observed.local_ranks > 1:
        text += f" in each of {observed.local_ranks} ranks"
    text += f" on {counted(observed.cores, 'core')}"
    busy_cores = max((loader.busy_cores for loader in observed.loaders), default=0.0)
    if busy_cores >= 0.5:
        return f"{text}, of which the loader's workers use {busy_cores:.1f}."
    if threads * observed.local_ranks <= observed.cores:
        return f"{text}, for operators too small to gain by them."
    return f"{text}."


def _saving(site: Site) -> float:
    """Returns what fewer threads saved, or 0 if noise could explain that. A loss counts in any case."""
    saving = site.trials.fewer_threads
    if saving is not None and (saving.least >= _LEAST_SURE_SAVING or saving.median < 0):
        return saving.median
    return 0.0
