"""The Python function that packs experiments for a colleague."""

from pathlib import Path
from typing import Any

from bench_runner.api.calling import StrPath, warn_about
from bench_runner.report.bundle import bundle_as_json
from bench_runner.run.bundles.packing import write_bundle
from bench_runner.store.store import Store


def bundle(reference: str, out: StrPath, output_dir: StrPath = "outputs") -> dict[str, Any]:
    """Packs a signature or a sweep into a new zip file for `reproduce`. Returns the object of `--format json`."""
    store = Store(Path(output_dir))
    path = Path(out).expanduser()
    manifest = write_bundle(store, reference, path)
    warn_about(store)
    return bundle_as_json(manifest, path)
