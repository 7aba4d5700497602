"""The configs that an experiment is measured and checked against."""

from typing import Any

from bench_runner.config.config import Config
from bench_runner.config.setting import REFERENCE
from bench_runner.config.validation import validate
from bench_runner.config.variants import (
    is_data_key,
    step_settings,
    switched_off,
    variant_values,
    with_first_values,
    with_same_data,
)


def original_of(config: Config) -> Config:
    """Returns the config with the first value of each key of `variants`."""
    if not config.may_be_variant:
        return config
    return validate(with_first_values(config.plain()))


def without_step_settings(config: Config) -> Config:
    """Returns the config with a plain training step: each of `STEP_SETTINGS` is off."""
    if not config.has_step_settings:
        return config
    plain = config.plain()
    return validate(switched_off(plain, step_settings(plain)))


def without_data_variants(config: Config) -> Config:
    """Returns the config whose baseline and reference read the same data as it does."""
    if "data" not in (config.baseline.sections or ()):
        return config
    return validate(with_same_data(config.plain()))


def variant_of(config: Config, benchmark: str) -> dict[str, Any]:
    """Returns the keys and values that make the config a variant in this benchmark, which may be none."""
    if not config.may_be_variant:
        return {}
    return variant_values(config.plain(), benchmark)


def data_variant_of(config: Config, benchmark: str) -> dict[str, Any]:
    """Returns the part of `variant_of` that lies in `data`."""
    return {key: value for key, value in variant_of(config, benchmark).items() if is_data_key(key)}


def baseline_of(config: Config, benchmark: str) -> Config:
    """Returns the config that this one's speed-up is measured against."""
    if not config.suite[benchmark].times_data():
        config = without_data_variants(config)
    baseline = config.baseline
    same_sizes = original_of(config).with_setting(baseline.setting)
    return same_sizes.with_options(benchmark, batch_size=baseline.batch_size, chunk_size=baseline.chunk_size)


def is_baseline(config: Config, benchmark: str) -> bool:
    """Returns whether the config is its own baseline in this benchmark, so that it has no speed-up to measure."""
    if not config.suite[benchmark].runs_model:
        return not data_variant_of(config, benchmark)
    if variant_of(config, benchmark):
        return False
    baseline = baseline_of(config, benchmark)
    return (
        config.setting == baseline.setting
        and config.batch_size_of(benchmark) == baseline.batch_size_of(benchmark)
        and config.chunk_of(benchmark) == baseline.chunk_of(benchmark)
    )


def at_batch(config: Config, benchmark: str, batch_size: int) -> Config:
    """Returns the config at a smaller batch size.

    If its micro-batches do not divide that, it gets the most that do, and at least two.
    """
    micro_batches = getattr(config.suite[benchmark], "accumulate", None)
    config = config.with_options(benchmark, batch_size=batch_size)
    if not micro_batches or batch_size % micro_batches == 0:
        return config
    counts = range(2, min(micro_batches, batch_size) + 1)
    fewer = max(count for count in counts if batch_size % count == 0 or count == 2)
    options = config.suite[benchmark].model_copy(update={"accumulate": fewer})
    return config.model_copy(update={"suite": config.suite | {benchmark: options}})


def on_one_rank(config: Config, benchmark: str, threads: int) -> Config:
    """Returns the config on a single rank, with the batch size and the threads that each of its ranks has."""
    batch_size = config.batch_size_of(benchmark) // config.ranks_of(benchmark)
    return config.model_copy(update={"world_size": 1}).with_options(benchmark, batch_size=batch_size, threads=threads)


def reference_of(config: Config) -> Config:
    """Returns the config that outputs are checked against: eager fp32 on its data, with no TF32 and no variant."""
    original = without_step_settings(original_of(without_data_variants(config)))
    suite = {name: options.as_reference_for(config.optimize) for name, options in original.suite.items()}
    return original.with_setting(REFERENCE).model_copy(update={"suite": suite})
