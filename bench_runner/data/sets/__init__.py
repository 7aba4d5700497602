"""Data sets. The module named by `data.source` has a `build(config, wanted)`."""

import importlib
from collections.abc import Iterable
from typing import Any

from bench_runner.data.items import Items, Wanted
from bench_runner.experiment.data_config import DataConfig


def build_data(config: DataConfig, wanted: Wanted) -> Items | Iterable[Any]:
    return importlib.import_module(f"{__name__}.{config.source}").build(config, wanted)
