"""Takes a call of `generate` apart: into its tensors, and the options that may differ from call to call."""

import io
import pickle
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, Self

from torch import nn

from bench_runner.models.examples.outline import digest_of
from bench_runner.portable.arguments import Arguments, tensors_within

# What stands for an argument that only listens. An engine must still feed it, and it needs no code of ours.
_SILENT = {"streamer": SimpleNamespace(put=id, end=tuple), "monitor_progress": id}
_SHARED = (type, FunctionType, ModuleType, nn.Module, io.IOBase, type(threading.Lock()), type(threading.RLock()))
_TOKENIZER_FILES = (
    "config.json", "tokenizer*.json", "*vocab*.json", "vocab.txt", "merges.txt", "*.model", "*.spm", "*.tiktoken",
    "special_tokens_map.json", "added_tokens.json", "normalizer.json", "*processor_config.json", "chat_template.*",
)  # fmt: skip


@dataclass(frozen=True)
class Options:
    """The keyword arguments of one call that hold no tensor, as they were before the call."""

    pickled: bytes
    shared: tuple[Any, ...]  # what `pickled` only refers to: code, tokenizers, and what cannot be copied
    digest: str

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(values)
        return cls(file.getvalue(), tuple(pickler.shared), digest_of([values]))

    @property
    def key(self) -> tuple[bytes, tuple[int, ...]]:
        """What equal options have in common."""
        return self.pickled, tuple(map(id, self.shared))

    def values(self) -> dict[str, Any]:
        """Returns a new copy of the options."""
        values: dict[str, Any] = _Unpickler(self).load()
        return values


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        from transformers import PreTrainedTokenizerBase, ProcessorMixin

        super().__init__(file)
        self.shared: list[Any] = []
        self._shared_kinds = (*_SHARED, PreTrainedTokenizerBase, ProcessorMixin)

    def persistent_id(self, obj: Any) -> int | None:
        if not isinstance(obj, self._shared_kinds):
            return None
        self.shared.append(obj)
        return len(self.shared) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, options: Options) -> None:
        super().__init__(io.BytesIO(options.pickled))
        self._shared = options.shared

    def persistent_load(self, pid: int) -> Any:
        return self._shared[pid]


def split(arguments: Arguments) -> tuple[Arguments, dict[str, Any]]:
    """Returns the positional arguments with the keywords that hold tensors, and the other keywords."""
    args, kwargs = arguments
    silenced = kwargs | {name: _SILENT[name] for name in listeners_in(kwargs)}
    options = {name: value for name, value in silenced.items() if not tensors_within(value)}
    return (args, {name: value for name, value in silenced.items() if name not in options}), options


def listeners_in(kwargs: dict[str, Any]) -> list[str]:
    return [name for name in _SILENT if kwargs.get(name) is not None]


def call_obstacle(module: nn.Module, kwargs: dict[str, Any]) -> str | None:
    """Returns why a call cannot be made again with the same result, as a clause that follows its name."""
    from transformers import MaxTimeCriteria

    if "generate" in vars(module):
        return "is wrapped in code of the script's"
    if kwargs.get("past_key_values") is not None:
        return "is given a cache, which it changes"
    if any(isinstance(criterion, MaxTimeCriteria) for criterion in kwargs.get("stopping_criteria") or ()):
        return "is given a MaxTimeCriteria, whose time would have run out in a replay"
    _, options = split(((), kwargs))
    for name, value in options.items():
        try:
            shared = Options.of({name: value}).shared
        except Exception as error:  # An object may refuse in any way.
            return f"is given a {name} that cannot be copied ({error})"
        if any(isinstance(each, nn.Module) for each in shared):
            return f"is given a module in {name}, which a setting would not reach"
    return None


def state_obstacle(before: Options, kwargs: dict[str, Any]) -> str | None:
    """Returns which option a call has changed, if any, since each repetition would then do other work."""
    _, options = split(((), kwargs))
    if Options.of(options).key == before.key:
        return None
    old = before.values()
    for name, value in options.items():
        if Options.of({name: value}).key != Options.of({name: old[name]}).key:
            return f"is given a {name} that keeps state from call to call"
    return None


def keep_tokenizer(module: nn.Module, out: Path) -> None:
    """Makes `out` if the model came from a folder, which may be gone later, and copies its tokenizer's files there."""
    folder = getattr(module, "name_or_path", None)
    if not folder or not Path(folder).is_dir():
        return
    out.mkdir(exist_ok=True)
    for pattern in _TOKENIZER_FILES:
        for file in filter(Path.is_file, Path(folder).glob(pattern)):
            shutil.copyfile(file, out / file.name)
