"""More threads than the cores, or the work, have room for."""

from collections.abc import Iterator

from bench_runner.profiling.findings.observed import Site
from bench_runner.profiling.findings.process import Process, finding
from bench_runner.profiling.profile import Finding

_LEAST_SHARE = 0.15
_LEAST_SURE_SAVING = 0.1
_LEAST_SHARE_BEYOND_CORES = 0.03  # Such a setting cannot help, so it is reported even if it costs little.


def too_many_threads(process: Process) -> Iterator[Finding]:
    observed = process.observed
    tried = [site for site in observed.sites if site.trials.fewer_threads is not None]
    if not tried:
        return
    costliest = max(tried, key=process.site_share)
    threads = costliest.threads
    is_beyond_cores = threads * observed.local_ranks > observed.cores
    share = sum(process.site_share(site) * _saving(site, is_beyond_cores) for site in tried)
    if share < _LEAST_SHARE_BEYOND_CORES or (share < _LEAST_SHARE and not is_beyond_cores):
        return
    what = f"PyTorch runs {threads} threads"
    if observed.local_ranks > 1:
        what += f" in each of {observed.local_ranks} ranks"
    what += f" on {observed.cores} core(s)"
    busy_cores = max((loader.busy_cores for loader in observed.loaders), default=0.0)
    if busy_cores >= 0.5:
        what += f", of which the loader's workers use {busy_cores:.1f}"
    elif not is_beyond_cores:
        what += ", for operators too small to gain by them"
    fewer = costliest.trials.threads
    what += f". With {fewer}, {costliest.name} took {1 - _saving(costliest, is_beyond_cores):.0%} of the time."
    place = process.find_call(r"[\w.]*\bset_num_threads\(")
    fix = f"Call torch.set_num_threads({fewer})."
    if place is None:
        fix = f"Call torch.set_num_threads({fewer}) at the start, or run with OMP_NUM_THREADS={fewer}."
    yield finding("too_many_threads", place or costliest.place, share, what=what, fix=fix)


def _saving(site: Site, is_beyond_cores: bool) -> float:
    """Returns what fewer threads saved, or 0 if noise could explain that. A loss counts in any case."""
    saving = site.trials.fewer_threads
    if saving is None:
        return 0.0
    is_sure = saving.least >= _LEAST_SURE_SAVING or (is_beyond_cores and saving.least > 0)
    if is_sure or saving.median < 0:
        return saving.median
    return 0.0
