"""The `inference` benchmark."""

from typing import Any

from torch import Tensor

from bench_runner.experiment.config import Config
from bench_runner.measure.device import Device
from bench_runner.models.outputs import is_finite, main_output, tensors_in
from bench_runner.suite.benchmark import Benchmark


class Inference(Benchmark):
    """Timed: one forward pass in eval mode with gradients off, on inputs that are already on the device.

    That includes entering autocast, freeing the previous output and waiting for the device.
    """

    name = "inference"

    def __init__(self, config: Config, device: Device, is_verifying: bool = False) -> None:
        super().__init__(config, device, is_verifying)
        model = self.load_model()
        self.inputs, _ = self.make_batch(model)
        self.convert(model.module)
        self.forward = self.optimize(model.module, self.inputs)
        self.output_key = model.output_key
        self.output: Any = None

    def step(self) -> None:
        self.output = None  # first, so that two outputs never count towards the peak
        self.output = self.forward(*self.inputs)

    def release(self) -> None:
        self.output = None

    def figures(self) -> dict[str, Any]:
        shapes = [list(tensor.shape) for tensor in tensors_in(self.output)]
        return super().figures() | {"output_shape": shapes[0] if len(shapes) == 1 else shapes}

    def result(self) -> dict[str, list[Tensor]]:
        self.release()
        output = self.forward(*self.verification_inputs)
        outputs = [tensor.cpu() for tensor in tensors_in(output)]
        return {"outputs": outputs, "main": [main_output(output, self.output_key).cpu()]}

    def problem(self) -> str | None:
        return None if is_finite(self.output) else "The output holds NaN or infinity."


build = Inference
