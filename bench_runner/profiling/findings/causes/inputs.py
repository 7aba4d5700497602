"""Inputs that waste a model's time: single items, and padding."""

from collections.abc import Iterator

from bench_runner.profiling.findings.dependence import can_be_batched
from bench_runner.profiling.findings.observed import Loader, Padding, Site
from bench_runner.profiling.findings.process import Process, finding
from bench_runner.profiling.profile import Finding

_LEAST_SHARE = 0.12
_LEAST_SURE_SAVING = 0.08
_LEAST_CALLS = 8
_LEAST_CALLS_IN_AN_UPDATE = 4
_LEAST_PADDING = 0.3
_PADS_TO_FIXED_LENGTH = r".*\bpadding='max_length'"
_PADS = r"[\w.]*\b(pad_sequence|pad)\(|[\w.]+\(.*\bpadding=(True|'longest')"


def item_by_item(process: Process) -> Iterator[Finding]:
    for site in process.observed.sites:
        if site.single_calls < max(_LEAST_CALLS, 0.9 * site.sampled_calls) or site.trials.can_batch is False:
            continue
        # Calls between which the weights change cannot be joined.
        updates = site.update_rounds
        if not process.observed.optimizer_steps:
            updates = site.backward_rounds
        if site.calls < _LEAST_CALLS_IN_AN_UPDATE * updates:
            continue
        what = f"{site.name} is called with one item at a time ({site.all_calls:,} calls)."
        saving = site.trials.batched
        if saving is not None and saving.least >= _LEAST_SURE_SAVING:
            part = saving.median
            what += f" In a batch of {site.trials.batch_size}, an item took {1 - part:.0%} of the time."
        elif not site.is_on_cpu:
            part = process.python_part(site.name) or 0.0
            what += f" The device waits for Python in {part:.0%} of a call."
        else:
            continue
        share = process.site_share(site) * part
        loader = _loader_of_single_items(process, site)
        has_loader = loader is not None
        if share < _LEAST_SHARE or not can_be_batched(
            site.stack, process.sources, has_loader_of_single_items=has_loader
        ):
            continue
        size = site.trials.batch_size or 32
        if loader is not None:
            yield finding("item_by_item", loader.place, share, what=what, fix=f"Pass batch_size={size} or more.")
        elif site.stack and not site.stack[0].is_users:
            fix = f"Pass a list of items in one call, with batch_size={size} or more, sorted by length if they differ."
            yield finding("item_by_item", site.place, share, what=what, fix=fix)
        else:
            fix = f"Stack {size} or more items of similar size, and call it once for each batch."
            yield finding("item_by_item", site.place, share, what=what, fix=fix)


def _loader_of_single_items(process: Process, site: Site) -> Loader | None:
    for loader in process.observed.loaders:
        is_around = any(entry.file == loop.file for entry in site.stack for loop in loader.loops)
        # The loader's count leaves out the steps that were not timed.
        if loader.batch_size == 1 and is_around and loader.batches >= site.all_calls / 2:
            return loader
    return None


def padding(process: Process) -> Iterator[Finding]:
    for site in process.observed.sites:
        if site.padding is None or site.padding.fraction < _LEAST_PADDING:
            continue
        share = process.site_share(site) * _part_spent_on_padding(process, site, site.padding)
        if share < _LEAST_SHARE:
            continue
        length = site.padding.length
        what = (
            f"{site.padding.fraction:.0%} of what {site.name} is given is padding: "
            f"rows of {length * (1 - site.padding.fraction):.0f} positions on average are padded to {length}."
        )
        fix = "Put rows of similar length in the same batch, by sorting or bucketing them."
        place = None
        if site.padding.is_fixed:
            fix = "Pad each batch only to its longest row, and put rows of similar length in the same batch."
            place = process.find_call(_PADS_TO_FIXED_LENGTH)
        yield finding("padding", place or process.find_call(_PADS) or site.place, share, what=what, fix=fix)


def _part_spent_on_padding(process: Process, site: Site, padding: Padding) -> float:
    saving = site.trials.unpadded
    if saving is not None and saving.least >= _LEAST_SURE_SAVING:
        return saving.median
    if saving is not None or not padding.is_marked:  # Zeros may be data.
        return 0.0
    return padding.fraction * (1 - (process.python_part(site.name) or 0.0))
