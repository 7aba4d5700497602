"""Builds the data set of any source. A source's spec names a function of that spec and what the model wants."""

from collections.abc import Iterable
from typing import Any

from bench_runner.config.registry import DATA
from bench_runner.data.items import Items, Wanted
from bench_runner.data.spec import DataSpec


def build_data(config: DataSpec, wanted: Wanted) -> Items | Iterable[Any]:
    return DATA.implementation(config.source)(config, wanted)
