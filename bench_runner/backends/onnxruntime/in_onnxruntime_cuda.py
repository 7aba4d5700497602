"""Runs a part in ONNX Runtime, on its CUDA provider."""

import re
from typing import Any

import onnxruntime
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from bench_runner.portable.parts import OnnxPart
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
_FOR_SIZES = re.compile(
    "Shape|Size|Gather|Slice|Split|Concat|Reshape|Squeeze|Unsqueeze|Transpose|Expand|Identity|Cast|Range|ConstantOfShape|"
    "Add|Sub|Mul|Div|Mod|Neg|Abs|Sign|Floor|Ceil|Min|Max|ReduceProd|Equal|Less.*|Greater.*|Not|And|Or|Xor|Where"
)


class OrtCudaSession:
    """A part in a session of its own. Each call binds the tensors' own memory anew, so calls may overlap."""

    def __init__(
        self,
        part: OnnxPart,
        device: str,
        has_torch_between: bool,
        provider_options: dict[str, Any],
        options: onnxruntime.SessionOptions | None = None,
    ) -> None:
        self._part = part
        self._device = torch.device(device)
        options = options or onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.inter_op_num_threads = 1
        if has_torch_between:
            options.add_session_config_entry("session.force_spinning_stop", "1")
        # It would move single nodes to the CPU, with at most a warning. Only dynamic sizes have to be computed there.
        is_on_gpu = self._device.type == "cuda"
        is_fixed = all(isinstance(size, int) for shape, _ in part.inputs.values() for size in shape)
        if is_on_gpu and is_fixed:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        provider = f"{self._device.type.upper()}ExecutionProvider"
        providers = [(provider, provider_options)]
        try:
            self._session = onnxruntime.InferenceSession(part.file, options, providers, enable_fallback=False)
        except Exception:
            # A provider that does not load is only logged, and then every operator looks refused.
            _require(provider, onnxruntime.InferenceSession(part.file, providers=providers))
            raise
        _require(provider, self._session)
        if is_on_gpu and self.work_on_cpu():
            raise RuntimeError(f"ONNX Runtime would compute {', '.join(self.work_on_cpu())} on the CPU.")

    def work_on_cpu(self) -> list[str]:
        """Returns the operators that the session runs on the CPU, apart from those that sizes are computed with."""
        assigned = self._session.get_provider_graph_assignment_info()
        nodes = [node for piece in assigned if piece.ep_name == "CPUExecutionProvider" for node in piece.get_nodes()]
        return sorted({node.op_type for node in nodes if not _FOR_SIZES.fullmatch(node.op_type)})

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        device = self._device
        place = (device.type, device.index or 0)
        binding = self._session.io_binding()
        for name, x in zip(self._part.inputs, inputs, strict=True):
            binding.bind_input(name, *place, _ELEMENTS[x.dtype], tuple(x.shape), x.data_ptr())
        results: dict[str, Tensor] = {}
        for name, (shape, dtype) in self._part.outputs.items():
            sizes = [size for size in shape if isinstance(size, int)]
            if len(sizes) == len(shape):
                results[name] = torch.empty(sizes, dtype=dtype, device=device)
                binding.bind_output(name, *place, _ELEMENTS[dtype], sizes, results[name].data_ptr())
            else:
                binding.bind_output(name, *place)
        self._wait_for_torch()  # It computes on a stream of its own, and returns once that is idle.
        self._session.run_with_iobinding(binding)
        allocated = dict(zip(self._part.outputs, binding.get_outputs(), strict=True))
        # Its allocator knows nothing of torch's streams, and would reuse memory that a queued kernel has yet to read.
        copies = {
            name: from_dlpack(allocated[name]).to(dtype, copy=True)
            for name, (_, dtype) in self._part.outputs.items()
            if name not in results
        }
        if copies:
            self._wait_for_torch()
        results |= copies
        return [results[name] for name in self._part.outputs]

    def _wait_for_torch(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()


def _require(provider: str, session: onnxruntime.InferenceSession) -> None:
    if session.get_providers()[0] != provider:
        raise Unsupported(
            f"ONNX Runtime {onnxruntime.__version__} could not start its {provider}, and its log says why. It must be "
            f"built for the same major release of CUDA as torch {torch.__version__}, which has {torch.version.cuda}."
        )
