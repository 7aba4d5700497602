"""The first code of ours in a script's Python, which finds this folder on its PYTHONPATH.

A shell script may also start a very old Python, so this file uses no newer syntax.
"""

import os
import sys

_FOLDER = os.path.dirname(__file__)  # noqa: PTH120
_OLDEST_PYTHON = (3, 10)


def _import_package():  # type: () -> None
    """Makes bench-runner importable, but nothing that is installed beside it."""
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    spec = PathFinder.find_spec("bench_runner", [_FOLDER.rsplit(os.sep, 4)[0]])
    assert spec and spec.loader
    sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def _boot():  # type: () -> None
    try:
        _import_package()
        from bench_runner.scripts.boot.start import start

        start()
    except BaseException:
        # `site` would go on, and the script would run with nothing held back.
        sys.stderr.write("bench-runner could not start in " + sys.executable + ":\n")
        sys.excepthook(*sys.exc_info())
        os._exit(1)


sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
sys.path_importer_cache.pop(_FOLDER, None)
if sys.version_info >= _OLDEST_PYTHON:
    _boot()
elif os.environ.get("BENCH_RUNNER_STOPWATCH") == str(os.getppid()):
    sys.stderr.write("bench-runner can watch only Python 3.10 or later, and this is " + sys.version.split()[0] + ".\n")
    os._exit(1)

# The user's own is next. If there is none, `site` ignores the ImportError.
_this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
