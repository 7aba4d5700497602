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
    """Each Core gives its thread a signal stack, and puts the earlier one back when it is freed.

    If two are freed in the order they were made, that one is gone, and the next signal, such as Ctrl-C or
    the end of a loader's worker, is a segmentation fault.
    """
    return openvino.Core()


class OpenVinoRequest:
    def __init__(self, part: OnnxPart, floats: str, dynamic_group: int) -> None:
        """`dynamic_group` activations share a scale in dynamic int8, which 0 switches off."""
        core, threads = lasting_core(), torch.get_num_threads()
        options = {
            "INFERENCE_PRECISION_HINT": _HINTS[floats],  # Its default is bf16 wherever the CPU has that.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": dynamic_group,
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": threads > (psutil.cpu_count(logical=False) or threads),
            "ENABLE_CPU_PINNING": False,  # as for PyTorch's threads
        }
        self.compiled = core.compile_model(core.read_model(part.file), "CPU", options)
        if (used := self.compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()) != _HINTS[floats]:
            raise Unsupported(f"OpenVINO has no {floats} on this CPU, and would compute in {used}.")
        self._part, self._request = part, self.compiled.create_infer_request()

    def __call__(self, *given: Tensor) -> list[Tensor]:
        request, results = self._request, self._part.new_outputs(torch.device("cpu"))
        for place, x in enumerate(given):
            if x.dtype in (torch.int64, torch.int32) and x.numel() and int(x.abs().max()) > _MOST_EXACT:
                raise Unsupported(f"OpenVINO does not compute exactly on whole numbers above {_MOST_EXACT:,}.")
            request.set_input_tensor(place, openvino.Tensor(x.numpy(), shared_memory=True))
        for place, x in enumerate(results):
            request.set_output_tensor(place, openvino.Tensor(x.numpy(), shared_memory=True))
        request.infer(share_outputs=True)
        return results
