"""Runs the user's example or data set for its calls. Planning does so too, in a process of its own, to sign them."""

import json
import os
import random
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset, default_collate

from bench_runner.benchmarks.real_calls.sample import requests_of
from bench_runner.config.chunk import Chunk
from bench_runner.core.limits import MAX_READ_CALLS
from bench_runner.data.batches import Collate, IndexedBatches
from bench_runner.data.items import Items, Wanted
from bench_runner.data.sources.build import build_data
from bench_runner.data.sources.spec import CustomData
from bench_runner.data.spec import DataSpec
from bench_runner.models.examples.function import FunctionExample
from bench_runner.models.examples.outline import digest_of
from bench_runner.models.examples.resizing import batch_size_of
from bench_runner.models.examples.saved import read_example
from bench_runner.models.examples.source import InputRequest
from bench_runner.models.examples.streams import may_be_calls, read_beginning
from bench_runner.models.imports.user_code import add_import_folder, import_target
from bench_runner.models.state import seed_everything
from bench_runner.portable.arguments import tensors_within
from bench_runner.protocol import CallsSummary
from bench_runner.status import DataError


def data_batches(options: DataSpec, wanted: Wanted, batch_sizes: Sequence[int]) -> Iterator[Any]:
    """Yields a data set's batches of these sizes in turn. One that makes its own batches keeps those."""
    seed_everything(wanted.seed)
    data = build_data(options, wanted)
    collate: Collate = data.collate if isinstance(data, Items) else default_collate
    if ":" in options.collate:
        collate = import_target(options.collate)
    elif isinstance(options, CustomData):
        collate = _collate_equal_items
    if isinstance(data, Items):
        requests = list(islice(requests_of(len(data), batch_sizes), 256 * MAX_READ_CALLS)) if len(data) else []
        random.Random(wanted.seed).shuffle(requests)  # The limits may end the reading, and it may be sorted.
        loader = IndexedBatches(data, collate, wanted.seed)
        for indices in requests:
            yield loader[0, indices].content
    elif isinstance(data, IterableDataset):
        stream = iter(data)
        for size in cycle(batch_sizes):
            items = list(islice(stream, size))
            if not items:
                return
            yield collate(items)
    else:
        yield from data


def _collate_equal_items(items: list[Any]) -> Any:
    try:
        return default_collate(items)
    except RuntimeError as error:
        raise DataError(
            f"The data's items cannot be stacked into a batch of {len(items)}: {str(error).rstrip('.')}. "
            "Give data.collate=file.py:name, a function that pads them, or use batch_size=1."
        ) from None


def summarise_function(target: str, folders: str, chunk_size: int | str | None, sizes: str, seed: int) -> CallsSummary:
    """Returns what planning needs to know of the calls of `model.example`. `folders` and `sizes` are JSON."""
    _enter(folders)
    source = FunctionExample(target)
    sides = Chunk.parse(chunk_size).sides if chunk_size else ()
    batch_sizes = json.loads(sizes)
    examples, is_series = source.examples(InputRequest(batch_sizes[0], sides, "inference", seed), batch_sizes)
    return _summary(read_beginning(examples).calls, keeps_batches=is_series or source.takes_batch)


def summarise_saved(file: str, is_trusted: bool, version: str) -> CallsSummary:
    """Likewise for a saved file. `version` only keeps the cache of planning's questions up to date."""
    return _summary([read_example(file, is_trusted)], keeps_batches=False)


def summarise_data(section: str, folders: str, sizes: str, seed: int) -> CallsSummary:
    """Likewise for `data=custom`, whose section is JSON."""
    _enter(folders)
    batch_sizes = json.loads(sizes)
    wanted = Wanted(shape=(), batch_size=batch_sizes[0], is_training=False, seed=seed, needs_labels=False)
    batches = data_batches(CustomData.model_validate_json(section), wanted, batch_sizes)
    return _summary(read_beginning(batches).calls, keeps_batches=True)


def _enter(folders: str) -> None:
    workdir, root = json.loads(folders)
    os.chdir(workdir)
    if root:
        add_import_folder(Path(root))


def _summary(examples: list[Any], keeps_batches: bool) -> CallsSummary:
    calls = examples
    if len(examples) == 1 and may_be_calls(examples[0]):
        keeps_batches = True
        is_surely_calls = len(examples[0]) > 2 or isinstance(examples[0][0], tuple | dict)
        if is_surely_calls:  # Two tensors are as likely one call's arguments.
            calls = examples[0]
    tensors = [tensors_within(call) for call in calls]
    batch_sizes = {batch_size_of(call) for call in tensors if call}
    batch_size = None
    if len(batch_sizes) == 1 and not keeps_batches:
        (batch_size,) = batch_sizes
    item_shapes = {tuple(x.shape[1:] for x in call) for call in tensors}
    has_texts = any(map(holds_texts, calls))
    # A data set's last batch may be smaller, and that is no variety.
    has_many_batches = len({batch_size_of(call) for call in tensors if call and len(calls) > 2}) > 2
    varies = len(item_shapes) > 1 or has_many_batches or has_texts
    return CallsSummary(digest=digest_of(examples), batch_size=batch_size, varies=varies)


def holds_texts(batch: Any) -> bool:
    return texts_in(batch) is not None


def texts_in(batch: Any) -> Sequence[str] | None:
    """Returns the texts of a batch that is only texts, or texts and then their labels."""
    if not isinstance(batch, list | tuple) or not batch:
        return None
    if all(isinstance(part, str) for part in batch):
        return batch
    first = batch[0]
    if isinstance(first, list | tuple) and first and all(isinstance(part, str) for part in first):
        return first
    return None
