"""What torchao's quantizers in `int8/` work with, and where they note what they find."""

from collections.abc import Callable

from bench_runner.backends.context import Context
from bench_runner.backends.notes import BuildNotes
from bench_runner.config.config import Config


class QuantizationJob(BuildNotes):
    """The quantization of one module, before a mode gets it."""

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config)
        self.context = context
        self.device_type = context.device.torch_device.type
        self.after_compiling: list[Callable[[], None]] = []  # called after the first step
