"""Proves that a script's loader makes batches outside the script, and writes its files for the store."""

import hashlib
import random
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from bench_runner.config.recording_file import LoaderFacts, write_loader_facts
from bench_runner.core.atomic import replacing
from bench_runner.data.sources.script import SavedLoader, ScriptStream, source_of
from bench_runner.models.state import seed_everything
from bench_runner.scripts.recording.candidate import ScriptLoader
from bench_runner.scripts.recording.content import digest_of_content
from bench_runner.scripts.recording.inside.file_writes import FileWrites


def finish_loader(loader: ScriptLoader, batch_axes: Sequence[int | None] | None, out: Path) -> ScriptLoader:
    """Returns the loader with the name of its recording in `out`, or with an obstacle."""
    if loader.file is None:
        return loader
    file = Path(loader.file)
    if batch_axes is None:
        return ScriptLoader(obstacle="the module's calls have no axis of independent items")
    if any(axis != 0 for axis in batch_axes):
        loader = replace(loader, inputs=[])
    facts = LoaderFacts(dataset_file="", inputs=loader.inputs)
    writes = FileWrites()
    with ExitStack() as undoing:
        writes.install(undoing)
        try:
            pickle_digest = digest_of_content(torch.load(file, weights_only=False), read_names=None)
            saved = SavedLoader(file, facts)
            with writes.noted() as written:
                items, batch = _draw_batch(saved, loader.batch_size)
        except (Exception, SystemExit) as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
            return ScriptLoader(
                obstacle=f"its data set cannot be read outside the script ({cause}). Files that the script itself "
                "downloads or makes are gone by then, so run it once on its own first"
            )
    if written:  # Workers have no sandbox.
        return ScriptLoader(obstacle=f"its data set writes the file {written[0]} when it is read")
    if not batch or batch[0].shape[:1] != (items,):
        return ScriptLoader(obstacle="its batches do not start with a tensor whose first axis holds the items")

    digest = digest_of_content((pickle_digest, batch), read_names=None)
    facts = replace(facts, dataset_file=f"{digest[:16]}.dataset")
    with replacing(out / facts.dataset_file) as temporary:
        shutil.copyfile(file, temporary)
    path = out / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.loader"
    write_loader_facts(path, facts)
    return replace(loader, file=path.name)


def _draw_batch(saved: SavedLoader, batch_size: int) -> tuple[int, list[Tensor]]:
    """Returns the number of items and the tensors of a batch, which is the same one for the same data."""
    seed_everything(0)
    source = source_of(saved)
    if isinstance(source, ScriptStream):
        items = list(islice(source, batch_size))
    else:
        indices = random.Random(0).sample(range(len(source)), min(batch_size, len(source)))
        items = list(map(source.read, indices))
    return len(items), source.collate(items)
