"""Times a claim on weights that are aligned as the user's are.

`from_pretrained` leaves them where they lie in the file, off alignment. An aligned copy can run a fifth faster.
"""

import json
from pathlib import Path

from torch import nn

from bench_runner.models.checkpoints.mapped_weights import misalign, offsets_of

_SUFFIX = ".offsets"  # of the file beside a saved module, if any of its weights were off alignment


def save_alignment(module: nn.Module, module_file: Path) -> None:
    if offsets := offsets_of(module):
        module_file.with_suffix(_SUFFIX).write_text(json.dumps(offsets))


def restore_alignment(module: nn.Module, module_file: Path) -> None:
    """Call it before `apply`, since a mode that stays in torch computes on the user's own weights too."""
    file = module_file.with_suffix(_SUFFIX)
    if file.exists():
        misalign(module, json.loads(file.read_bytes()))
