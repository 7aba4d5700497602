"""What a script's own run shows of its training, which decides what is worth trying. An agent imports this."""

from dataclasses import dataclass, field, replace
from typing import Any

COMPUTE_TYPES = ("fp32", "tf32", "fp16", "bf16")  # the finest first

# The sources of a run's data
BATCHES = "the batches of the loader ({})"
INPUTS = "the model's inputs"
DRAWS = "{}'s random numbers"


@dataclass(kw_only=True)
class LoaderFacts:
    workers: int
    prefetch_factor: int | None
    is_persistent: bool
    is_pinned: bool
    place: str  # of the loop that reads it
    has_changing_data_set: bool = False  # Fetching changes it, as with a cache or a position in a stream.
    wait_s: float = 0.0
    epoch_steps: list[int] = field(default_factory=list)  # in which its first epochs began


@dataclass(kw_only=True)
class TrainingFacts:
    """`asdict` gives its JSON."""

    device_type: str = "cpu"
    cores: int = 1
    threads: int = 1
    halves: list[str] = field(default_factory=list)  # that the device is fast in
    has_tf32: bool = False  # whether the device has it
    compute_type: str = "fp32"  # the coarsest of the script's own
    may_autocast: bool = True
    modules: list[str] = field(default_factory=list)  # that are trained
    batch_size: int = 1  # the first axis of the first call's first tensor
    has_convolutions: bool = False
    has_channels_last: bool = False
    has_cudnn_benchmark: bool = False
    has_batch_norm: bool = False
    has_compiled_code: bool = False
    has_blocks_to_compile: bool = False
    has_blocks_to_checkpoint: bool = False
    has_many_shapes: bool = False
    has_optimizer: bool = False
    has_scaler: bool = False
    draws_random_numbers: bool = False  # within a trained module
    page_faults: float = 0.0  # in a step, where glibc may be their cause
    optimizer_kernels: list[str] = field(default_factory=list)  # that it could take
    loaders: dict[str, LoaderFacts] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TrainingFacts":
        loaders = {name: LoaderFacts(**loader) for name, loader in stored["loaders"].items()}
        return replace(cls(**stored), loaders=loaders)


def is_about_draws(source: str) -> bool:
    return DRAWS.format("") in source
