"""The folder that carries a check's weights and reference outputs from one worker to the next."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from bench_runner.config.baseline import reference_of
from bench_runner.config.config import Config
from bench_runner.config.signature import signature
from bench_runner.run.workers.factory import WorkerFactory


@contextmanager
def check_folder(factory: WorkerFactory, config: Config) -> Iterator[str]:
    """Yields an empty folder, or for a search's probe that of the probe before it, if that had the same reference.

    Screening never changes the weights. A job keeps only one such folder for a device, since each holds them again.
    """
    if config.verify.stage != "screen":
        with tempfile.TemporaryDirectory(dir=factory.build["cache_dir"]) as scratch:
            yield scratch
        return
    context = factory.context
    folder = context.pool.scratch_dir / f"screening-{context.device}"
    label = folder / "reference.txt"
    code = context.unpacked and context.unpacked.top
    samples = config.sample_set(factory.benchmark)
    identity = repr((signature(reference_of(config).plain()), factory.benchmark, samples, code))
    if not (label.exists() and label.read_text("utf-8") == identity):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    label.unlink(missing_ok=True)  # A check that is cut off may leave half a file.
    yield str(folder)
    label.write_text(identity, "utf-8")
