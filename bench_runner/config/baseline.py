"""The configs that an experiment is measured and checked against."""

from bench_runner.config.config import Config
from bench_runner.config.setting import REFERENCE


def baseline_of(config: Config, benchmark: str) -> Config:
    baseline = config.baseline
    same_sizes = config.with_setting(baseline.setting)
    return same_sizes.with_options(benchmark, batch_size=baseline.batch_size, chunk_size=baseline.chunk_size)


def is_baseline(config: Config, benchmark: str) -> bool:
    def essentials(one: Config) -> tuple[object, ...]:
        return one.setting, one.batch_size_of(benchmark), one.chunk_of(benchmark)

    return not config.suite[benchmark].runs_model or essentials(config) == essentials(baseline_of(config, benchmark))


def on_one_rank(config: Config, benchmark: str, threads: int) -> Config:
    """With the batch and the threads that each of its ranks has."""
    batch_size = config.batch_size_of(benchmark) // config.ranks_of(benchmark)
    return config.model_copy(update={"world_size": 1}).with_options(benchmark, batch_size=batch_size, threads=threads)


def reference_of(config: Config) -> Config:
    """Eager fp32 with no TF32, which outputs are checked against."""
    suite = {name: options.as_reference_for(config.optimize) for name, options in config.suite.items()}
    return config.with_setting(REFERENCE).model_copy(update={"suite": suite})
