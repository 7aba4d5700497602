"""Runs a part in ONNX Runtime, on its CPU or CUDA provider."""

from typing import Any

import onnxruntime
import torch
from torch import Tensor

from bench_runner.portable.parts import OnnxPart, Ports
from bench_runner.status import Unsupported

# As TensorProto.DataType numbers them.
_ELEMENTS = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.float64: 11,
    torch.bfloat16: 16,
}


class OrtSession:
    """A part in a session of its own. A call runs it on the tensors' own memory."""

    def __init__(
        self,
        part: OnnxPart,
        device: str,
        is_int8: bool,
        has_torch_between: bool,
        cuda: dict[str, Any] | None = None,
        options: Any = None,
    ) -> None:
        """`cuda` are the options of that provider."""
        self._part = part
        self._device = torch.device(device)
        options = options or onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.inter_op_num_threads = 1
        if has_torch_between:
            options.add_session_config_entry("session.force_spinning_stop", "1")
        if cuda:  # Or it would move single nodes to the CPU, with at most a warning.
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        elif not torch.cpu._is_vnni_supported():  # There its quickest int8 products can overflow.
            options.add_session_config_entry("session.x64quantprecision", "1")
        provider = f"{self._device.type.upper()}ExecutionProvider"
        # That fusion would take a product with a float bias before int8's could, and unpack its weights in every call.
        without = []
        if is_int8:
            without = ["MatMulAddFusion"]
        providers = [(provider, cuda or {})]
        try:
            self._session = onnxruntime.InferenceSession(
                part.file, options, providers, enable_fallback=False, disabled_optimizers=without
            )
        except Exception:
            if cuda:  # A provider that does not load is only logged, and then every operator looks refused.
                _require(provider, onnxruntime.InferenceSession(part.file, providers=providers))
            raise
        self._session.disable_fallback()
        _require(provider, self._session)
        self._binding = self._session.io_binding()
        self._inputs = self._binding_arguments(part.inputs)
        self._outputs = self._binding_arguments(part.outputs)

    def _binding_arguments(self, ports: Ports) -> list[tuple[Any, ...]]:
        """Returns for each port all that binding it takes, except the address."""
        device = self._device
        return [
            (name, device.type, device.index or 0, _ELEMENTS[dtype], shape) for name, (shape, dtype) in ports.items()
        ]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        results = self._part.new_outputs(self._device)
        for port, x in zip(self._inputs, inputs, strict=True):
            self._binding.bind_input(*port, x.data_ptr())
        for port, x in zip(self._outputs, results, strict=True):
            self._binding.bind_output(*port, x.data_ptr())
        if self._device.type == "cuda":  # It computes on a stream of its own, and returns once that is idle.
            torch.cuda.synchronize(self._device)
        self._session.run_with_iobinding(self._binding)
        return results


def _require(provider: str, session: Any) -> None:
    if session.get_providers()[0] != provider:
        raise Unsupported(
            f"ONNX Runtime {onnxruntime.__version__} could not start its {provider}, and its log says why. It must be "
            f"built for the same major release of CUDA as torch {torch.__version__}, which has {torch.version.cuda}."
        )
