"""Hands redirected paths to the libraries and programs that open files in native code."""

# ruff: noqa: PTH113, PTH118, PTH119
import functools
import os
from contextlib import suppress
from typing import Any, NamedTuple

from bench_runner.scripts.boot.imports import when_imported
from bench_runner.scripts.sandbox.inside.os_functions import leads_to, working_location
from bench_runner.scripts.sandbox.inside.replacing import Function
from bench_runner.scripts.sandbox.inside.view import View


class PathUse(NamedTuple):
    """A function that takes a path. For a method, `self` has position 0."""

    name: str
    position: int
    keyword: str
    mode: str  # r reads, w replaces and a changes the file
    mode_keyword: str | None = None  # of the argument after the path, if that gives the mode


_PATH_USES = {
    "torch": [
        PathUse("_C.PyTorchFileWriter.__init__", 1, "file_name", "w"),
        PathUse("_C.PyTorchFileReader.__init__", 1, "file_name", "r"),
        PathUse("_C.ScriptModule.save", 1, "filename", "w"),
        PathUse("_C.ScriptFunction.save", 1, "filename", "w"),
        PathUse("_C.import_ir_module", 1, "filename", "r"),
        PathUse("UntypedStorage.from_file", 0, "filename", "r", "shared"),
        PathUse("autograd.profiler.profile.export_chrome_trace", 1, "path", "w"),
    ],
    "safetensors": [PathUse("serialize_file", 1, "filename", "w"), PathUse("safe_open", 0, "filename", "r")],
    "tokenizers": [PathUse("Tokenizer.save", 1, "path", "w"), PathUse("Tokenizer.from_file", 0, "path", "r")],
    "sentencepiece": [PathUse("SentencePieceProcessor.LoadFromFile", 1, "arg", "r")],
    "soundfile": [PathUse("SoundFile.__init__", 1, "file", "r", "mode")],
    "sphn": [PathUse("write_wav", 0, "filename", "w"), PathUse("read", 0, "filename", "r")],
    "torchaudio": [PathUse("save", 0, "uri", "w"), PathUse("load", 0, "uri", "r"), PathUse("info", 0, "uri", "r")],
    "torchvision.io.image": [PathUse("write_file", 0, "filename", "w"), PathUse("read_file", 0, "path", "r")],
    "cv2": [
        PathUse("imwrite", 0, "filename", "w"),
        PathUse("imread", 0, "filename", "r"),
        PathUse("VideoWriter", 0, "filename", "w"),
    ],
    "h5py": [PathUse("File.__init__", 1, "name", "r", "mode")],
    "sqlite3.dbapi2": [PathUse("connect", 0, "database", "a")],
    "pyarrow": [PathUse("memory_map", 0, "path", "r", "mode"), PathUse("OSFile", 0, "path", "r", "mode")],
    "pyarrow.parquet.core": [
        PathUse("ParquetWriter.__init__", 1, "where", "w"),
        PathUse("ParquetFile.__init__", 1, "source", "r"),
        PathUse("read_table", 0, "source", "r"),
    ],
    "onnxruntime": [PathUse("InferenceSession.__init__", 1, "path_or_bytes", "r")],
}
_WRITE_LAST_ARGUMENT = {"ffmpeg", "lame"}


def redirect_libraries(view: View, temporary_folder: str) -> None:
    paths = _Paths(view)
    for name, uses in _PATH_USES.items():
        when_imported(name, functools.partial(paths.patch, uses))
    when_imported("subprocess", paths.patch_subprocess)
    when_imported("tempfile", functools.partial(_patch_tempfile, temporary_folder))


class _Paths:
    def __init__(self, view: View) -> None:
        self._view = view

    def patch(self, uses: list[PathUse], module: Any) -> None:
        for use in uses:
            *holders, name = use.name.split(".")
            with suppress(AttributeError, TypeError):  # in another version of the library
                holder = functools.reduce(getattr, holders, module)
                replacement = self._redirected(getattr(holder, name), use)
                if isinstance(holder, type) and use.position == 0:
                    replacement = staticmethod(replacement)
                setattr(holder, name, replacement)

    def _redirected(self, function: Function, use: PathUse) -> Function:
        def call(*given: Any, **keywords: Any) -> Any:
            arguments = list(given)
            mode = use.mode
            if use.mode_keyword:
                following = arguments[use.position + 1 :] or [keywords.get(use.mode_keyword)]
                mode = "a" if following[0] is True else following[0] or mode
            if len(arguments) > use.position:
                arguments[use.position] = self._location(arguments[use.position], mode)
            elif use.keyword in keywords:
                keywords[use.keyword] = self._location(keywords[use.keyword], mode)
            return function(*arguments, **keywords)

        if isinstance(function, type):
            return _ClassStandIn(function.__name__, (), {"original": function, "make": call})
        return functools.wraps(function)(call)

    def _location(self, given: Any, mode: str) -> Any:
        """Returns what to pass for an argument, which need not be a path."""
        if not isinstance(given, str | os.PathLike):
            return given
        path = os.fsdecode(given)
        if path.startswith("file:"):
            return self._database_uri(path)
        if path in ("", ":memory:") or "://" in path:
            return given
        try:
            entry = self._view.find(path)
        except OSError:  # The library is to report the missing folder in its own way.
            return self._view.upper + os.path.normpath(self._view.absolute(path))
        if mode not in ("r", "rb"):
            for suffix in ("-wal", "-journal"):  # part of a database
                if os.path.isfile(entry.path + suffix):
                    self._view.copy_up(self._view.find(entry.path + suffix))
            return self._view.for_writing(entry, keeps_contents=mode not in ("w", "wb", "w+"))
        if leads_to(path, entry) or (entry.status is None and entry.shows_lower):
            return given
        return working_location(entry)

    def _database_uri(self, uri: str) -> str:
        from urllib.parse import quote, unquote, urlsplit

        parts = urlsplit(uri)
        if "mode=memory" in parts.query or parts.path in ("", ":memory:"):
            return uri
        mode = "r" if "mode=ro" in parts.query else "a"
        location = quote(self._location(unquote(parts.path), mode))
        return f"file:{location}?{parts.query}".rstrip("?")

    def patch_subprocess(self, module: Any) -> None:
        execute = module.Popen._execute_child

        def execute_in_view(process: Any, words: Any, *others: Any) -> None:
            executable, before, close_fds, pass_fds, folder, *rest = others
            if isinstance(words, list | tuple) and words:
                words = self._command(list(words), os.fsdecode(folder or ""))
            if folder is not None:
                with suppress(OSError):
                    folder = working_location(self._view.find(os.fsdecode(folder)))
            execute(process, words, executable, before, close_fds, pass_fds, folder, *rest)

        module.Popen._execute_child = execute_in_view

    def _command(self, words: list[Any], folder: str) -> list[Any]:
        """Returns a command whose arguments lead to the files that the script has written."""
        program = os.path.basename(os.fsdecode(words[0]))
        for index, word in enumerate(map(os.fsdecode, words)):
            is_option = word.startswith("-")
            is_for_python = program.startswith("python") and not word.endswith(".py")  # which has the view itself
            if not word or is_option or is_for_python or (index == 0 and "/" not in word):
                continue
            with suppress(OSError):
                entry = self._view.find(os.path.join(folder, word))
                is_output = index == len(words) - 1 and program.split("-")[0] in _WRITE_LAST_ARGUMENT
                is_in_new_folder = "/" in word and working_location(entry.parent or entry).startswith(self._view.upper)
                if is_output and "." in word and ":" not in word:
                    words[index] = self._view.for_writing(entry, keeps_contents=True)
                elif is_in_new_folder or (entry.is_upper and not entry.is_folder):
                    words[index] = entry.location
        return words


def _patch_tempfile(temporary_folder: str, module: Any) -> None:
    """New temporary files lie in a real folder, where other programs can write them too."""
    sanitize = module._sanitize_params

    def sanitize_in_view(*arguments: Any) -> tuple[Any, ...]:
        prefix, suffix, folder, path_type = sanitize(*arguments)
        if os.fsdecode(folder) == module.gettempdir():
            folder = os.fsencode(temporary_folder) if path_type is bytes else temporary_folder
        return prefix, suffix, folder, path_type

    module._sanitize_params = sanitize_in_view


class _ClassStandIn(type):
    """Stands for a native class, whose constructor cannot be replaced."""

    original: type
    make: Function

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        return cls.make(*arguments, **keywords)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.original)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.original, name)
