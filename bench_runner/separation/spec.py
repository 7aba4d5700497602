"""The keys of `data=stems`."""

from typing import Self

from pydantic import model_validator

from bench_runner.config.section import Shift, Text
from bench_runner.data.spec import FileData


class StemsData(FileData):
    tasks = ("separation",)
    needs = ("soundfile",)
    implementation = "bench_runner.separation.stems:build"
    is_folder = True
    sources: list[Text] | None = None
    """The files' names, in the order of the model's outputs. Default: [the model's own](data.md#stems)."""
    shift: Shift = "1s"
    """How much longer than the chunk a segment is read, for the shift augmentation. Segments start this far apart."""

    @model_validator(mode="after")
    def _no_uint8(self) -> Self:
        if self.collate == "uint8":
            raise ValueError("data.collate=uint8 is for images")
        return self
