"""Gives a script's loaders other workers, prefetching, persistence and pinned memory."""

import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from bench_runner.portable.train_setting import LoaderSetting
from bench_runner.portable.wrapping import replace, wholly_uncompiled

_PLAIN = (bool, int, float, str, bytes, type(None))
_DEEPEST = 5
_MOST_MEMBERS = 32
_PREFETCH_FACTOR = 2  # torch's default


def name_of(loader: DataLoader[Any]) -> str:
    """Returns what tells a loader from the script's others, and stays the same in each run."""
    sampler = loader.sampler
    if loader.batch_size is None and loader.batch_sampler is not None:
        sampler = loader.batch_sampler
    return f"{type(loader.dataset).__name__}, {type(sampler).__name__}, num_workers={loader.num_workers}"


def state_of(value: object, depth: int = _DEEPEST) -> object:
    """Returns a sketch of a data set's attributes, which changes with an epoch's number, a cache or a position."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return id(value), value.is_inference() or value._version
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        return value.shape, repr(value.flat[:_MOST_MEMBERS].tolist())
    members: Any = value
    if not isinstance(value, dict | list | tuple | set):
        members = getattr(value, "__dict__", None)
    if isinstance(members, dict):
        members = members.values()
    elif not isinstance(members, list | tuple | set):
        return id(value)
    if not depth:
        return len(members)
    return len(members), [state_of(member, depth - 1) for member in itertools.islice(members, _MOST_MEMBERS)]


class TunedLoaders:
    """A loader has its new arguments only while it starts an epoch, so the script reads back its own."""

    def __init__(self, settings: Mapping[str, LoaderSetting], on_use: Callable[[], None], undoing: ExitStack) -> None:
        self._on_use = on_use
        self._settings = settings
        self._kept: weakref.WeakKeyDictionary[DataLoader[Any], tuple[Any, object]] = weakref.WeakKeyDictionary()
        self._original = DataLoader.__iter__

        @wholly_uncompiled
        @functools.wraps(self._original)
        def start_epoch(loader: DataLoader[Any]) -> Any:
            return self._start_epoch(loader)

        replace(undoing, DataLoader, "__iter__", start_epoch)

    def _start_epoch(self, loader: DataLoader[Any]) -> Any:
        setting = self._settings.get(name_of(loader))
        if setting is None or get_worker_info() is not None:
            return self._original(loader)
        self._on_use()
        arguments = self._arguments(loader, setting)
        keeps_workers = arguments["persistent_workers"] and not loader.persistent_workers
        before = {name: vars(loader)[name] for name in arguments}
        vars(loader).update(arguments)
        try:
            if keeps_workers:
                return self._with_kept_workers(loader)
            return self._original(loader)
        finally:
            vars(loader).update(before)

    def _arguments(self, loader: DataLoader[Any], setting: LoaderSetting) -> dict[str, Any]:
        arguments: dict[str, Any] = {
            "num_workers": loader.num_workers,
            "prefetch_factor": loader.prefetch_factor or _PREFETCH_FACTOR,
            "persistent_workers": loader.persistent_workers,
        }
        arguments |= setting.changes()
        arguments["pin_memory"] = loader.pin_memory or bool(setting.pin_memory and torch.cuda.is_available())
        if not arguments["num_workers"]:
            arguments |= {"prefetch_factor": None, "persistent_workers": False, "timeout": 0}
        return arguments

    def _with_kept_workers(self, loader: DataLoader[Any]) -> Any:
        """Unlike torch's own persistent workers, these keep the order of the data, and follow a data set's changes."""
        iterator, earlier_state = self._kept.get(loader, (None, None))
        state = state_of((loader.dataset, loader.collate_fn, loader.worker_init_fn))
        if iterator is None or state != earlier_state or iterator._rcvd_idx < iterator._send_idx:
            iterator = loader._get_iterator()
            self._kept[loader] = (iterator, state)
            return iterator
        # New workers would draw their seed here, and the next shuffle comes from the same generator.
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        iterator._reset(loader)
        return iterator
