"""A measured setting, for your own model and training step. README.md says what was measured.

    import model
    step = model.wrap(net, optimizer, lambda forward, x, target: loss_fn(forward(x).float(), target))
    for x, target in loader:
        loss = step(x, target)
"""

import sys
from contextlib import contextmanager
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(HERE))
from support_4a309041 import needs, storage, switches, training

sys.path.remove(str(HERE))


@contextmanager
def settings():
    """What the measurement had switched. Each call runs in it, and puts it back afterwards."""
    with (
        switches.tf32('cpu', False),
        switches.threads(1),
    ):
        yield


def _forward(model, example):
    return model


def wrap(model, optimizer, loss_of):
    """Returns `step`, which takes a batch through the forward pass, the backward pass and the update.

    `step(*batch)` calls your `loss_of(forward, *batch)`, in which `forward` stands for your model. Your model and
    optimizer are changed in place, to the setting's type and layout.
    """
    needs.device('cpu')
    needs.packages(least={'torch': '2.13.0'})
    numbers = training.Numbers('cpu', weights=torch.float32)
    return training.TrainingStep(model, optimizer, loss_of, numbers, settings, _forward)


def load():
    """Returns the model that was measured, in fp32."""
    needs.device('cpu')
    return storage.read(HERE / 'original.pt')
