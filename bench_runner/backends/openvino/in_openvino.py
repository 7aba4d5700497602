"""Runs a part in OpenVINO, on the CPU. This module imports no torch."""

import importlib
import sys
import threading
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy

from bench_runner.portable import weights_file
from bench_runner.portable.cores import usable_cores
from bench_runner.portable.pool import Pool
from bench_runner.status import Unsupported

_MOST_EXACT = 2**24
_HINTS = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}
_MOST_COPIES = 4  # Each holds the weights once more, in the layout of its kernels.
_CONVERTER = "openvino.tools.ovc"


def _import_without_converter() -> ModuleType:
    """Imports OpenVINO, and its `convert_model` only once that is asked for. That is most of the import's time."""
    if "openvino" in sys.modules:
        return importlib.import_module("openvino")
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        package = importlib.import_module("openvino")
    finally:
        del sys.modules[_CONVERTER]

    def late_attribute(name: str) -> Any:
        if name != "convert_model":
            raise AttributeError(f"module 'openvino' has no attribute {name!r}")
        return importlib.import_module(_CONVERTER).convert_model

    vars(package).setdefault("__getattr__", late_attribute)
    return package


if TYPE_CHECKING:
    import openvino
else:
    openvino = _import_without_converter()


@cache
def lasting_core() -> openvino.Core:
    """Returns the one Core of this process.

    Each Core gives its thread a signal stack, and puts the earlier one back when it is freed.
    If two are freed in the order they were made, that one is gone, and the next signal, such as Ctrl-C or
    the end of a loader's worker, is a segmentation fault.
    """
    return openvino.Core()


def read_graph(file: Path) -> openvino.Model:
    return lasting_core().read_model(file, weights_file.data_of(file))


def compile_graph(
    model: openvino.Model, threads: int | None, floats: str, dynamic_group: int
) -> openvino.CompiledModel:
    """Compiles a graph for the CPU. `dynamic_group` activations share a scale in dynamic int8, which 0 switches off."""
    cores = usable_cores()
    threads = threads or cores
    options = {
        "INFERENCE_PRECISION_HINT": _HINTS[floats],  # Its default is bf16 wherever the CPU has that.
        "KV_CACHE_PRECISION": _HINTS[floats],  # Its default is 8 bits.
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": dynamic_group,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": threads > cores,
        "ENABLE_CPU_PINNING": False,  # as for PyTorch's threads
    }
    compiled = lasting_core().compile_model(model, "CPU", options)
    used = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    if used != _HINTS[floats]:
        raise Unsupported(f"OpenVINO has no {floats} on this CPU, and would compute in {used}.")
    return compiled


def check_floats(floats: str) -> None:
    """Raises Unsupported unless OpenVINO computes in that type on this CPU."""
    x = openvino.op.Parameter(openvino.Type.f32, openvino.Shape([1]))
    compile_graph(openvino.Model([x.output(0)], [x]), threads=1, floats=floats, dynamic_group=0)


class OpenVinoModel:
    """A compiled part. A call runs it on the arrays' own memory.

    The requests of a compiled model queue for its one stream, and more streams would each get only some of the threads.
    So a call that finds the model busy compiles a further copy, which is then kept. The second copy is compiled as soon
    as a second thread calls, so that a short call beside a long one seldom has to wait for that.
    """

    def __init__(self, file: Path, threads: int | None, floats: str, dynamic_group: int) -> None:
        model = read_graph(file)

        def new_request() -> openvino.InferRequest:
            return compile_graph(model, threads, floats, dynamic_group).create_infer_request()

        request = new_request()
        self.compiled = request.get_compiled_model()
        self._requests = Pool(new_request, most=_MOST_COPIES, ready=[request])
        self._only_thread: int | None = threading.get_ident()
        self._output_count = len(self.compiled.outputs)
        self._fixed_outputs = {
            index: (tuple(port.shape), port.element_type.to_dtype())
            for index, port in enumerate(self.compiled.outputs)
            if port.partial_shape.is_static
        }

    def __call__(self, *inputs: numpy.ndarray) -> list[numpy.ndarray]:
        for x in inputs:
            if x.dtype.kind == "i" and x.size and numpy.abs(x).max() > _MOST_EXACT:
                raise Unsupported(f"OpenVINO does not compute exactly on whole numbers above {_MOST_EXACT:,}.")
        if self._only_thread not in (None, threading.get_ident()):
            self._only_thread = None
            self._requests.add_spare()
        results = {index: numpy.empty(shape, dtype) for index, (shape, dtype) in self._fixed_outputs.items()}
        with self._requests.lent() as request:
            for index, x in enumerate(inputs):
                request.set_input_tensor(index, openvino.Tensor(x, shared_memory=True))
            for index, x in results.items():
                request.set_output_tensor(index, openvino.Tensor(x, shared_memory=True))
            request.infer(share_outputs=True)
            for index in range(self._output_count):
                if index not in results:  # The request writes to that buffer again in its next call.
                    results[index] = request.get_output_tensor(index).data.copy()
        return [results[index] for index in range(self._output_count)]
