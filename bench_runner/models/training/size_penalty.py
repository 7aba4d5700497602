"""DiffQ: training with quantization noise, and a penalty on the size that the model would then have."""

import torch
from torch import Tensor, nn

from bench_runner.benchmarks.spec import PipelineSpec

_BITS_IN_A_MIB = 8 * 2**20


class SizePenalty:
    """Adds DiffQ's noise to a module's weights. Calling it gives the term to add to the loss."""

    def __init__(self, module: nn.Module, options: PipelineSpec) -> None:
        from diffq import DiffQuantizer

        self._weight = options.diffq or 0.0
        try:
            self._quantizer = DiffQuantizer(module, options.diffq_min_size, group_size=options.diffq_group_size)
        except AssertionError:
            raise ValueError("suite.pipeline.diffq_group_size must divide each large weight. Try 1.") from None
        self._logits = [value for name, value in module.named_parameters() if name.endswith(self._quantizer.suffix)]
        if not self._logits:
            raise ValueError("No weight is above suite.pipeline.diffq_min_size, so DiffQ has nothing to quantize.")
        self._quantizer.no_optimizer()

    def join(self, optimizer: torch.optim.Optimizer) -> None:
        """Has the optimizer train the logits that set each group's number of bits."""
        optimizer.add_param_group({"params": self._logits, "lr": 1e-3, "weight_decay": 0})

    @property
    def parameters(self) -> list[nn.Parameter]:
        return self._logits

    def __call__(self) -> Tensor:
        """The part of the size that has a gradient. DiffQ's own `model_size` waits for the device at each layer."""
        quantizer = self._quantizer
        shares = torch.stack([logit.sigmoid().sum() for logit in self._logits]).sum()
        return self._weight * quantizer.group_size * (quantizer.max_bits - quantizer.min_bits) * shares / _BITS_IN_A_MIB

    def size_bytes(self) -> int:
        """The size that the model would have if it were quantized now."""
        return round(float(self._quantizer.model_size().detach()) * 2**20)
