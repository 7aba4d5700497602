"""Loads what a recording of `generate` holds beside its module and tensors: the calls' options, and a tokenizer."""

import sys
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from bench_runner.config.recording_file import TOKENIZER
from bench_runner.core.atomic import CannotWrite, new_folder
from bench_runner.models.sources.script.loading import places_on_this_machine
from bench_runner.portable.arguments import Arguments, CallForm


@dataclass(frozen=True)
class FormWithOptions(CallForm):
    """The form of calls whose options differ. A call's last tensor is the index of its own options."""

    options: tuple[dict[str, Any], ...]

    @property
    def is_flat(self) -> bool:
        return False

    @property
    def names(self) -> list[str | None]:
        return [*super().names, None]

    def filled(self, tensors: Sequence[Tensor]) -> Arguments:
        *inputs, index = tensors
        args, kwargs = super().filled(inputs)
        return args, kwargs | self.options[int(index)]


def load_options(file: Path | IO[bytes]) -> dict[str, dict[str, Any]]:
    """Returns the options of calls of `generate`, by the calls' keys. Equal options are one object."""
    options: dict[str, dict[str, Any]]
    options, imports = torch.load(file, map_location=places_on_this_machine(), weights_only=False)
    sys.modules.update(imports)
    return options


def with_options(form: CallForm, options: Sequence[dict[str, Any]]) -> tuple[CallForm, list[int] | None]:
    """Returns the form of calls with these options, and if those differ, the index that each call must bring."""
    distinct = {id(values): values for values in options}
    if len(distinct) == 1:
        return CallForm((*form.parts, *CallForm.of(((), options[0])).parts)), None
    indices = {key: index for index, key in enumerate(distinct)}
    return FormWithOptions(form.parts, tuple(distinct.values())), [indices[id(values)] for values in options]


def tokenizer_folder(recording: Path) -> Path:
    """Returns a folder beside the recording with the tokenizer that it holds, since transformers reads only folders."""
    folder = recording.with_suffix(f".{TOKENIZER}")
    if folder.is_dir():
        return folder
    try:
        with zipfile.ZipFile(recording) as archive, new_folder(folder) as temporary:
            for name in archive.namelist():
                if name.startswith(f"{TOKENIZER}/"):
                    (temporary / Path(name).name).write_bytes(archive.read(name))
    except CannotWrite:
        if not folder.is_dir():  # Another process may have been first.
            raise
    return folder
