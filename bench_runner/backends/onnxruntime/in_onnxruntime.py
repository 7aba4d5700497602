"""Runs a part in ONNX Runtime, on the CPU. This module imports no torch."""

from pathlib import Path

import numpy
import onnxruntime
from numpy._core._multiarray_umath import __cpu_features__

from bench_runner.portable.cores import usable_cores


class OrtSession:
    """A part in a session of its own, which any number of threads may call at once."""

    def __init__(
        self,
        file: Path,
        threads: int | None,
        is_int8: bool,
        has_torch_between: bool,
        has_fixed_shapes: bool,
        options: onnxruntime.SessionOptions | None = None,
    ) -> None:
        options = options or onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or usable_cores()
        options.inter_op_num_threads = 1
        options.enable_mem_pattern = has_fixed_shapes  # It would plan, and keep the plan, for each new shape.
        if has_torch_between:
            options.add_session_config_entry("session.force_spinning_stop", "1")
        if not __cpu_features__.get("AVX512VNNI"):  # There its quickest int8 products can overflow.
            options.add_session_config_entry("session.x64quantprecision", "1")
        # On a CPU, these fused kernels are slower than the two vectorized ones that each replaces.
        without = ["SkipLayerNormFusion", "BiasGeluFusion"]
        if is_int8:  # It would take a product with a float bias before int8's could, and unpack its weights each time.
            without.append("MatMulAddFusion")
        self._session = onnxruntime.InferenceSession(
            file, options, ["CPUExecutionProvider"], enable_fallback=False, disabled_optimizers=without
        )
        self._inputs = [port.name for port in self._session.get_inputs()]
        self._outputs = [port.name for port in self._session.get_outputs()]

    def __call__(self, *inputs: numpy.ndarray) -> list[numpy.ndarray]:
        outputs: list[numpy.ndarray] = self._session.run(self._outputs, dict(zip(self._inputs, inputs, strict=True)))
        return outputs
