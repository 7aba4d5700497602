"""Runs a part in OpenVINO, on the CPU."""

from functools import cache

import openvino
import psutil
import torch
from torch import Tensor

from bench_runner.portable.parts import OnnxPart
from bench_runner.status import Unsupported

_MOST_EXACT = 2**24
_HINTS = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}


@cache
def lasting_core() -> openvino.Core:
    """Returns the one Core of this process.

    Each Core gives its thread a signal stack, and puts the earlier one back when it is freed.
    If two are freed in the order they were made, that one is gone, and the next signal, such as Ctrl-C or
    the end of a loader's worker, is a segmentation fault.
    """
    return openvino.Core()


class OpenVinoRequest:
    """A compiled part. A call runs it on the tensors' own memory."""

    def __init__(self, part: OnnxPart, floats: str, dynamic_group: int) -> None:
        """`dynamic_group` activations share a scale in dynamic int8, which 0 switches off."""
        core = lasting_core()
        threads = torch.get_num_threads()
        options = {
            "INFERENCE_PRECISION_HINT": _HINTS[floats],  # Its default is bf16 wherever the CPU has that.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": dynamic_group,
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": threads > (psutil.cpu_count(logical=False) or threads),
            "ENABLE_CPU_PINNING": False,  # as for PyTorch's threads
        }
        self.compiled = core.compile_model(core.read_model(part.file), "CPU", options)
        used = self.compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        if used != _HINTS[floats]:
            raise Unsupported(f"OpenVINO has no {floats} on this CPU, and would compute in {used}.")
        self._part = part
        self._request = self.compiled.create_infer_request()

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        request = self._request
        results = self._part.new_outputs(torch.device("cpu"))
        for index, x in enumerate(inputs):
            if x.dtype in (torch.int64, torch.int32) and x.numel() and int(x.abs().max()) > _MOST_EXACT:
                raise Unsupported(f"OpenVINO does not compute exactly on whole numbers above {_MOST_EXACT:,}.")
            request.set_input_tensor(index, openvino.Tensor(x.numpy(), shared_memory=True))
        for index, x in enumerate(results):
            request.set_output_tensor(index, openvino.Tensor(x.numpy(), shared_memory=True))
        request.infer(share_outputs=True)
        return results
