"""A model in its measured setting. README.md says what was measured.

    import model
    y = model.load()(x)
"""

import sys
from contextlib import contextmanager
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE))
from support_4a309041 import calling, needs, precision, storage, switches, usage_statistics

sys.path.remove(str(HERE))


@contextmanager
def settings():
    """What the measurement had switched. Each call runs in it, and puts it back afterwards."""
    with (
        switches.tf32('cpu', None),
        switches.threads(1),
        switches.no_jit_autocast(),
    ):
        yield


def _model():
    original = storage.SavedModel(HERE / 'original.pt')
    folder = HERE / 'artifacts/1'
    model = torch.jit.load(folder / "trace.pt")
    model = precision.taking(model, torch.float32)
    inputs = [
        calling.Argument('input', ['batch', 3, 'chunk', 'chunk'], measured=[2, 3, 8, 8], dtype=torch.float32),
    ]
    for_other_shapes = precision.taking(original, torch.float32)
    return calling.Runner(model, inputs, 'cpu', settings, original, for_other_shapes, splits_batches=True)


def load():
    """Returns a callable with the original model's inputs and outputs."""
    needs.device('cpu')
    needs.packages(least={'torch': '2.13.0'})
    with usage_statistics.switched_off(), calling.as_measured(settings, 'cpu'):
        return _model()
