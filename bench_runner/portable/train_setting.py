"""What can be changed about a training script from outside. This module imports no torch."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class LoaderSetting:
    """None leaves an argument of the loader as the script gave it."""

    num_workers: int | None = None
    prefetch_factor: int | None = None
    persistent_workers: bool | None = None
    pin_memory: bool | None = None

    def changes(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class TrainSetting:
    """The defaults change nothing. `asdict` gives its JSON."""

    keeps_memory: bool = False  # whether malloc keeps what a step frees
    autocast: Literal["bf16", "fp16"] | None = None
    tf32: bool = False
    cudnn_benchmark: bool = False
    channels_last: bool = False
    compile: Literal["whole", "blocks"] | None = None
    any_shape: bool = False  # whether what is compiled takes inputs of any shape
    optimizer: Literal["fused", "foreach"] | None = None
    threads: int | None = None
    checkpointing: float = 0.0  # the share of the repeated blocks
    accumulate: int = 1  # the micro-batches of a batch
    loaders: dict[str, LoaderSetting] = field(default_factory=dict)  # by `train_loaders.name_of`

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TrainSetting":
        loaders = {name: LoaderSetting(**loader) for name, loader in stored["loaders"].items()}
        return replace(cls(**stored), loaders=loaders)

    def changes(self) -> list[str]:
        """Returns a few words for each change."""
        texts = {
            "freed memory kept": self.keeps_memory,
            f"{self.autocast} autocast": self.autocast,
            "TF32": self.tf32,
            "cudnn.benchmark": self.cudnn_benchmark,
            "channels_last": self.channels_last,
            "compile": self.compile == "whole",
            "compile by region": self.compile == "blocks",
            f"the {self.optimizer} optimizer": self.optimizer,
            f"threads={self.threads}": self.threads,
            f"checkpointing of {self.checkpointing:.0%} of the blocks": self.checkpointing,
            f"{self.accumulate} micro-batches": self.accumulate > 1,
        }
        changes = [text for text, is_on in texts.items() if is_on]
        for loader in self.loaders.values():
            changes += [f"{name}={value}" for name, value in loader.changes().items()]
        return list(dict.fromkeys(changes))

    def __str__(self) -> str:
        return ", ".join(self.changes()) or "nothing changed"


@dataclass(frozen=True, kw_only=True)
class TrainTarget:
    """What a setting was proven for."""

    device_type: str
    cores: int
    modules: list[str]  # by `train_calls.name_of`
