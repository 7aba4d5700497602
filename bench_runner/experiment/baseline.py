"""The configs that an experiment is measured and checked against."""

from typing import Any

from bench_runner.experiment.config import Config, Optimize, Precision


def with_options(config: Config, benchmark: str, **changes: Any) -> Config:
    """The config with changes to one benchmark's options. None changes nothing."""
    changes = {name: value for name, value in changes.items() if value is not None}
    options = config.suite.benchmarks[benchmark].model_copy(update=changes)
    return config.model_copy(update={"suite": config.suite.model_copy(update={benchmark: options})})


def baseline_of(config: Config, benchmark: str) -> Config:
    baseline = config.baseline
    assert baseline.resolved is not None
    same_sizes = config.model_copy(update={**dict(baseline.resolved), "cudnn_benchmark": baseline.cudnn_benchmark})
    return with_options(same_sizes, benchmark, batch_size=baseline.batch_size, chunk_size=baseline.chunk_size)


def is_baseline(config: Config, benchmark: str) -> bool:
    def essentials(one: Config) -> tuple[object, ...]:
        return one.precision, one.optimize, one.cudnn_benchmark, one.batch_size_of(benchmark), one.chunk_of(benchmark)

    return not config.suite.benchmarks[benchmark].runs_model or essentials(config) == essentials(
        baseline_of(config, benchmark)
    )


def is_out_of_the_box(config: Config) -> bool:
    return config.precision == Precision() and config.optimize == Optimize()


def on_one_rank(config: Config, benchmark: str, threads: int) -> Config:
    """With the batch and the threads that each of its ranks has."""
    batch_size = config.batch_size_of(benchmark) // config.ranks_of(benchmark)
    return with_options(config.model_copy(update={"world_size": 1}), benchmark, batch_size=batch_size, threads=threads)


def reference_of(config: Config) -> Config:
    """Eager fp32 with no TF32, which outputs are checked against."""
    strict = {"precision": Precision(tf32=False), "optimize": Optimize(), "cudnn_benchmark": False}
    reference = config.model_copy(update=strict)
    if config.suite.track and config.optimize.mode != "eager":  # Both must pad the track's end alike.
        return with_options(reference, "track", full_chunks=True)
    return reference
