"""The ways of decoding that an export of `generate` takes. This module imports no torch."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bench_runner.portable.weights_file import DamagedExport

FILE = "decoding.json"  # in the export's folder


class Decoding(NamedTuple):
    """What the export's proof has found out about ways of decoding."""

    proven: Sequence[str] = ()  # of those that the engine approximates
    takes_beams: bool = True

    def save(self, folder: Path) -> None:
        (folder / FILE).write_text(json.dumps(self._asdict()))

    @classmethod
    def load(cls, folder: Path) -> "Decoding":
        file = folder / FILE
        try:
            return cls(**json.loads(file.read_bytes()))
        except FileNotFoundError:
            raise DamagedExport(file, "is missing") from None
        except (ValueError, TypeError):
            raise DamagedExport(file, "is damaged") from None
