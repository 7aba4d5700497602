"""Fills an HTML template and writes it as one file, with its style and Plotly inside."""

import importlib.util
import json
import tempfile
from pathlib import Path
from typing import Any

import jinja2

from bench_runner import __version__
from bench_runner.core.atomic import CannotWrite, replacing
from bench_runner.core.errors import UsageError
from bench_runner.report.text import printable
from bench_runner.store.record import now

_HERE = Path(__file__).parent
_END_OF_OUR_TITLES = " · bench-runner</title>".encode()


def write_page(path: Path, template: str, data: object, **values: Any) -> None:
    """Writes a page. `data` is for its script, and `values` are for its template."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["printable"] = printable
    page = environment.get_template(template).render(
        # With no "<" in it, no text of the user's can end the script element.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        style=read_asset("page.css"),
        plotly=_plotly_script(),
        written=f"Written by bench-runner {__version__} on {now()[:16].replace('T', ' at ')} UTC.",
        **values,
    )
    _refuse_other_files(path)
    with replacing(path) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")


def read_asset(name: str) -> str:
    return (_HERE / name).read_text("utf-8")


def _plotly_script() -> str:
    spec = importlib.util.find_spec("plotly")  # Only its script is needed, and importing it takes a while.
    assert spec is not None and spec.origin is not None
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text("utf-8")


def refuse_unusable_page(path: Path, option: str = "--out") -> None:
    """Raises UsageError now if `write_page` could not write this file later. `option` is what chose its place."""
    try:
        _refuse_other_files(path)
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is no file. Choose another {option}.")
        nearest_existing = next(parent for parent in path.parents if parent.exists())
        tempfile.TemporaryFile(dir=nearest_existing).close()
    except OSError as error:
        raise UsageError(f"{CannotWrite(path, error)} Choose another {option}.") from None


def _refuse_other_files(path: Path) -> None:
    """A page replaces no file but an earlier page of ours."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{path} would get a web page, so its name must end in .html.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if _END_OF_OUR_TITLES not in file.read(4096):
                raise UsageError(f"{path} is no report of ours, and is not overwritten. Choose another --out.")
