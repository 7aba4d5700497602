"""The configs that an experiment is measured and checked against."""

from typing import Any

from bench_runner.config.config import Config
from bench_runner.config.setting import REFERENCE
from bench_runner.config.validation import validate
from bench_runner.config.variants import step_settings, switched_off, variant_values, with_first_values


def original_of(config: Config) -> Config:
    """With the first value of each key of `variants`."""
    return validate(with_first_values(config.plain())) if config.may_be_variant else config


def without_step_settings(config: Config) -> Config:
    return validate(switched_off(plain := config.plain(), step_settings(plain))) if config.has_step_settings else config


def variant_of(config: Config, benchmark: str) -> dict[str, Any]:
    return variant_values(config.plain(), benchmark) if config.may_be_variant else {}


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


def at_batch(config: Config, benchmark: str, batch_size: int) -> Config:
    """A smaller batch, in no more pieces than divide it."""
    pieces = getattr(config.suite[benchmark], "accumulate", None)
    config = config.with_options(benchmark, batch_size=batch_size)
    if not pieces or batch_size % pieces == 0:
        return config
    fewer = max(count for count in range(2, min(pieces, batch_size) + 1) if batch_size % count == 0 or count == 2)
    options = config.suite[benchmark].model_copy(update={"accumulate": fewer})
    return config.model_copy(update={"suite": config.suite | {benchmark: options}})


def on_one_rank(config: Config, benchmark: str, threads: int) -> Config:
    """With the batch and the threads that each of its ranks has."""
    batch_size = config.batch_size_of(benchmark) // config.ranks_of(benchmark)
    return config.model_copy(update={"world_size": 1}).with_options(benchmark, batch_size=batch_size, threads=threads)


def reference_of(config: Config) -> Config:
    """Eager fp32 with no TF32 and no variant, which outputs are checked against."""
    original = without_step_settings(original_of(config))
    suite = {name: options.as_reference_for(config.optimize) for name, options in original.suite.items()}
    return original.with_setting(REFERENCE).model_copy(update={"suite": suite})
