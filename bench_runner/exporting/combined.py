"""The folder of a script with several modules: an export of each, and the files at the top that serve them all."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from bench_runner.exporting import layout, support

_MODEL = '''"""The exports of a script's modules, as one. README.md says what was measured.

    import model
    model.apply(net)  # Each exported module within `net` is now faster.

`EXPORTS[name]` is the model.py of one of them, with its `load`.
"""

import importlib.util
from pathlib import Path

HERE = Path(__file__).resolve().parent


def _imported(name):
    spec = importlib.util.spec_from_file_location("model", HERE / {modules!r} / name / "model.py")
    export = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(export)
    return export


EXPORTS = {{name: _imported(name) for name in {names!r}}}


def apply(net):
    """Speeds up each exported module that `net` is or holds, and returns `net`. Raises ValueError if there is none."""
    problems = []
    for name, export in EXPORTS.items():
        try:
            export.apply(net)
        except ValueError as problem:
            problems.append(f"{{name}}: {{problem}}")
    if len(problems) == len(EXPORTS):
        raise ValueError("\\n".join(problems))
    return net


def remove(net):
    """Undoes `apply`, and returns `net`."""
    return EXPORTS[{first!r}].remove(net)  # Each export knows what all have applied.


def calls(net):
    """Returns how many calls were `fast`, how many went to the `original` code, and for which `reasons`."""
    return EXPORTS[{first!r}].calls(net)
'''


def write_combined(folder: Path, names: Sequence[str]) -> None:
    """Writes run.py, model.py and requirements.txt for the exports in `folder/modules/NAME/`."""
    shutil.copyfile(support.LAUNCHER / layout.RUNNER, folder / layout.RUNNER)
    text = _MODEL.format(modules=layout.MODULES, names=list(names), first=names[0])
    (folder / layout.CODE["export"]).write_text(text, encoding="utf-8")
    files = [folder / layout.MODULES / name / layout.REQUIREMENTS for name in names]
    lines = {line for file in files for line in file.read_text().splitlines(keepends=True)}
    (folder / layout.REQUIREMENTS).write_text("".join(sorted(lines)))


def exports_in(folder: Path) -> list[Path]:
    """Returns the export of each module, or else the folder itself."""
    return sorted(file.parent for file in folder.glob(f"{layout.MODULES}/*/{layout.CODE['export']}")) or [folder]
