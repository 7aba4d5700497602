"""Python runs this as it starts, in each process of a script that run.py has started.

It imports nothing that the script could notice, and starts the exports' own code once the script has imported torch.
"""

# Importing pathlib here would hide a script's own modules that are named like those that pathlib imports.
# ruff: noqa: PTH100, PTH118, PTH119, PTH120, PTH123
from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType, TracebackType
    from typing import Any

_HERE = os.path.dirname(__file__)
_COUNTS = "EXPORT_RUN_COUNTS"  # the folder in which the script's further processes leave their counts


class _AfterImport:
    """A finder that calls a function as soon as torch has been imported."""

    def __init__(self, then: Callable[[], None]) -> None:
        self._then = then
        self._is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch" or self._is_searching:
            return None
        from importlib.util import find_spec

        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return None
        loader = spec.loader
        execute = loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                vars(loader).pop("exec_module", None)
                # A new list, since another thread's import may be going through the old one.
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                self._then()

        vars(loader)["exec_module"] = execute_and_call
        return spec


class _Run:
    """This process's part in the script's run."""

    def __init__(self, folders: list[str]) -> None:
        self._folders = folders
        self._codes: dict[str, dict[str, Any]] = {}  # the names in each model.py
        self._has_failed = False
        self._pid = os.getpid()
        name = f"export-run-{self._pid}-"
        temporary = os.path.abspath(os.environ.get("TMPDIR") or os.environ.get("TEMP") or "/tmp")
        self._counts = os.environ.setdefault(_COUNTS, os.path.join(temporary, name + os.urandom(8).hex()))
        self._is_first = os.path.basename(self._counts).startswith(name)  # also after the script's own exec

    def start(self) -> None:
        first_pid = self._pid if self._is_first else None
        try:
            vars(sys)["_export_run"] = self._first_code()["_script_run"](self._codes, self._counts, first_pid)
        except Exception as error:
            self._fail(error)

    def finish(self) -> None:
        if not self._is_first or os.getpid() != self._pid or self._has_failed:
            return
        try:
            self._first_code()["_script_report"](self._codes, self._counts)
        except Exception as error:
            self._fail(error)

    def _first_code(self) -> dict[str, Any]:
        """Runs each model.py, once. None enters `sys.modules`, where the script may have a `model` of its own."""
        for folder in self._folders:
            if folder not in self._codes:
                file = os.path.join(folder, "model.py")
                code = {"__name__": "exported_model", "__file__": file}
                with open(file, "rb") as source:
                    exec(compile(source.read(), file, "exec", dont_inherit=True), code)
                self._codes[folder] = code
        return self._codes[self._folders[0]]

    def _fail(self, error: Exception) -> None:
        self._has_failed = True
        message = f"run.py: The export does not load, so the script runs without it. {type(error).__name__}: {error}"
        print(message, file=sys.__stderr__)


def _hide_frames_in(folders: list[str]) -> None:
    """Leaves the export's frames out of the traceback that the script ends with."""
    show = sys.excepthook
    prefixes = tuple(folder + os.sep + name for folder in folders for name in ("support_", "startup" + os.sep))

    def without_ours(entry: TracebackType | None) -> TracebackType | None:
        kept = []
        while entry:
            if not entry.tb_frame.f_code.co_filename.startswith(prefixes):
                kept.append(entry)
            entry = entry.tb_next
        for earlier in reversed(kept):
            earlier.tb_next = entry
            entry = earlier
        return entry

    def show_scripts_frames(kind: type[BaseException], error: BaseException, entry: TracebackType | None) -> None:
        entry = without_ours(entry)
        show(kind, error.with_traceback(entry), entry)

    sys.excepthook = show_scripts_frames


def _run_hidden_sitecustomize() -> None:
    """Imports the `sitecustomize` that Python would have found without this one."""
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


def _main() -> None:
    sys.path[:] = [path for path in sys.path if path != _HERE]
    folders = os.environ.get("EXPORT_RUN_FOLDERS")
    if folders and not hasattr(sys, "_export_run"):
        vars(sys)["_export_run"] = None
        run = _Run(folders.split(os.pathsep))
        atexit.register(run.finish)
        _hide_frames_in(folders.split(os.pathsep))
        if "torch" in sys.modules:
            run.start()
        else:
            sys.meta_path.insert(0, _AfterImport(run.start))
    _run_hidden_sitecustomize()


if __name__ == "sitecustomize":
    _main()
