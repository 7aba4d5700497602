"""The copy of `bench_runner.portable` in an export."""

import hashlib
import re
from functools import cache
from pathlib import Path

from bench_runner import portable, status

_ABOUT = '"""What model.py runs on. It is a copy of the code that the measurement ran."""\n'


@cache
def sources() -> dict[str, str]:
    """By module, with relative imports."""
    files = [*sorted(Path(portable.__file__).parent.glob("*.py")), Path(status.__file__)]
    texts = {file.stem: file.read_text(encoding="utf-8") for file in files} | {"__init__": _ABOUT}
    ours = re.compile(r"^from bench_runner\.(portable\.?)?", re.MULTILINE)
    return {name: ours.sub("from .", text) for name, text in texts.items()}


def package_name() -> str:
    """Exports of two releases can then be loaded in one process."""
    return f"support_{hashlib.sha256(repr(sources()).encode()).hexdigest()[:8]}"


def copy_into(folder: Path) -> None:
    (package := folder / package_name()).mkdir(exist_ok=True)
    for name, text in sources().items():
        (package / f"{name}.py").write_text(text, encoding="utf-8")
