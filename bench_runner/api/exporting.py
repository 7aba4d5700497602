"""The Python functions that write and check an export."""

from pathlib import Path
from typing import Any

from bench_runner.api.calling import StrPath, progress_for
from bench_runner.config.compose.keywords import as_overrides
from bench_runner.config.output_dir import output_dir_of
from bench_runner.exporting import check as checking
from bench_runner.exporting import export as exporting
from bench_runner.exporting.combined import exports_in
from bench_runner.exporting.effort import Effort
from bench_runner.report import claims, export_page
from bench_runner.store.store import Store


def export(
    signature: str,
    out: StrPath,
    *overrides: str,
    benchmark: str | None = None,
    untrained: bool = False,
    keep_samples: bool = False,
    progress: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Writes a folder that runs without bench-runner. Returns the object of `export --format json`."""
    lines = [*overrides, *as_overrides(settings)]
    folder = Path(out).expanduser()
    store = Store(output_dir_of(lines))
    row = exporting.row_to_export(store, signature, benchmark)
    effort = Effort.from_overrides(lines, "export")
    options = exporting.ExportOptions(may_be_untrained=untrained, keeps_samples=keep_samples, effort=effort)
    with progress_for(store, progress) as listener:
        record = exporting.export_row(store, row, folder, options, listener=listener, page=export_page.page)
    return claims.export_as_json(record, folder)


def check(folder: StrPath, *overrides: str, progress: bool = True, **settings: Any) -> dict[str, Any]:
    """Verifies and times an export on this machine. `holds` says whether its claim does."""
    lines = [*overrides, *as_overrides(settings)]
    with progress_for(Store(output_dir_of(lines)), progress) as listener:
        folders = exports_in(Path(folder).expanduser())
        return claims.checks_as_json({export.name: checking.check(export, lines, listener) for export in folders})
