import torch

from bench_runner.plugins.specs import TensorSpec
from bench_runner.plugins.worker import TASKS, Inference, Items, Mode, Model
from tests import fake_clock


class Waiting(torch.nn.Linear):
    seconds = 0.02

    def forward(self, x):
        fake_clock.spend(self.seconds)
        return super().forward(x)


def build_model(spec):
    return Model(Waiting(4, spec.width), TASKS["generic"](spec.loss), [TensorSpec(shape=["batch", 4])])


class Hurried(Mode):
    def wrap(self, module, inputs):
        module.seconds /= self.spec.factor
        return lambda *given: module(*given) + self.spec.offset  # which forgets autocast

    def figures(self):
        return {"hurried_by": self.spec.factor}


class Serve(Inference):
    def step(self):
        super().step()
        self.reply = self.output.numpy().tobytes()

    def figures(self):
        if self.options.is_sloppy:
            return {"reply_bytes": "many", "undeclared": 1, "loss": float("nan")}
        return super().figures() | {"reply_bytes": len(self.reply)}


class Ramp(Items):
    def __init__(self, spec, wanted):
        self.length, self.shape = spec.length, wanted.shape

    def __len__(self):
        return self.length

    def read(self, index):
        return (torch.full(self.shape, float(index)),)
