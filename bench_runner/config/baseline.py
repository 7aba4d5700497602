"""The configs that an experiment is measured and checked against."""

from typing import Any

from bench_runner.config.config import Config
from bench_runner.config.setting import REFERENCE
from bench_runner.config.validation import validate
from bench_runner.config.variants import variant_values, with_first_values


def original_of(config: Config) -> Config:
    """With the first value of each key of `variants`."""
    return validate(with_first_values(config.plain())) if config.baseline.sections else config


def variant_of(config: Config, benchmark: str) -> dict[str, Any]:
    return variant_values(config.plain(), benchmark) if config.baseline.sections else {}


def baseline_of(config: Config, benchmark: str) -> Config:
    baseline = config.baseline
    same_sizes = original_of(config).with_setting(baseline.setting)
    return same_sizes.with_options(benchmark, batch_size=baseline.batch_size, chunk_size=baseline.chunk_size)


def is_baseline(config: Config, benchmark: str) -> bool:
    def essentials(one: Config) -> tuple[object, ...]:
        return one.setting, one.batch_size_of(benchmark), one.chunk_of(benchmark)

    if not config.suite[benchmark].runs_model:
        return True
    return not variant_of(config, benchmark) and essentials(config) == essentials(baseline_of(config, benchmark))


def on_one_rank(config: Config, benchmark: str, threads: int) -> Config:
    """With the batch and the threads that each of its ranks has."""
    batch_size = config.batch_size_of(benchmark) // config.ranks_of(benchmark)
    return config.model_copy(update={"world_size": 1}).with_options(benchmark, batch_size=batch_size, threads=threads)


def reference_of(config: Config) -> Config:
    """Eager fp32 with no TF32 and no variant, which outputs are checked against."""
    original = original_of(config)
    suite = {name: options.as_reference_for(config.optimize) for name, options in original.suite.items()}
    return original.with_setting(REFERENCE).model_copy(update={"suite": suite})
