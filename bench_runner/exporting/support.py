"""The support package of an export: a copy of `bench_runner.portable`, and of the code that runs each runtime."""

import hashlib
import re
from functools import cache
from pathlib import Path

from bench_runner import backends, portable, status

_ABOUT = '"""What model.py runs on. It is a copy of the code that the measurement ran."""\n'
_ABSOLUTE_IMPORT = re.compile(r"^from bench_runner\.(portable\.?)?", re.MULTILINE)


@cache
def sources() -> dict[str, str]:
    """Returns the text of each module, by its name, with relative imports."""
    files = [*sorted(Path(portable.__file__).parent.glob("*.py")), *_runtime_files(), Path(status.__file__)]
    texts = {file.stem: file.read_text(encoding="utf-8") for file in files}
    texts["__init__"] = _ABOUT
    return {name: _ABSOLUTE_IMPORT.sub("from .", text) for name, text in texts.items()}


def _runtime_files() -> list[Path]:
    """Returns each `backends/NAME/in_NAME.py`. An export gets them all, since exports share a package of one name."""
    files = Path(backends.__file__).parent.glob("*/in_*.py")
    return sorted(file for file in files if file.stem == f"in_{file.parent.name}")


def package_name() -> str:
    """Returns a name that follows from the code, so that exports of two releases can be loaded in one process."""
    return f"support_{hashlib.sha256(repr(sources()).encode()).hexdigest()[:8]}"


def copy_into(folder: Path) -> None:
    package = folder / package_name()
    package.mkdir(exist_ok=True)
    for name, text in sources().items():
        (package / f"{name}.py").write_text(text, encoding="utf-8")
