"""OpenVINO, on the CPU."""

from collections import Counter
from pathlib import Path
from typing import Any

import openvino

from bench_runner.backends.generation import GenerationProgram, GenerationWork
from bench_runner.backends.int8.repair import FloatLayers
from bench_runner.backends.openvino.compiled import describe, note_threads, options_for, types_in
from bench_runner.backends.openvino.generation_models import check_releases
from bench_runner.backends.openvino.in_openvino import OpenVinoModel, lasting_core
from bench_runner.backends.runtime.mode import RuntimeMode
from bench_runner.backends.runtime.runtime import Batches, Runtime
from bench_runner.core.columns import Figures
from bench_runner.portable.glue import RunPart
from bench_runner.portable.parts import OnArrays, OnnxPart


class OpenVino(Runtime):
    runner = OpenVinoModel

    def describe(self) -> Figures:
        return describe()

    def options(self) -> dict[str, Any]:
        return options_for(self.config.precision)

    def load(self, part: OnnxPart) -> RunPart:
        run = super().load(part)
        note_threads(_compiled(run), self.notes)
        return run

    def quantize(self, part: OnnxPart, folder: Path, choice: FloatLayers, batches: Batches) -> Path:
        import nncf

        model = lasting_core().read_model(part.file)
        file = folder / f"{part.file.stem}.xml"
        float_nodes = set(part.nodes_of(choice.float_layers))
        # One node of ONNX can become several, whose names start with its own.
        names = [op.get_friendly_name() for op in model.get_ops()]
        names = [name for name in names if name[: name.rfind("#") + 1] in float_nodes]
        ignored = nncf.IgnoredScope(names=names, validate=False)
        if self.config.precision.quantize == "int8":
            feeds = [[x.numpy() for x in batch] for batch in batches]
            has_attention = any(op.get_type_name() == "Softmax" for op in model.get_ops())
            model = nncf.quantize(
                model,
                nncf.Dataset(feeds),
                subset_size=len(feeds),
                model_type=nncf.ModelType.TRANSFORMER if has_attention else None,
                ignored_scope=ignored,
            )
        else:
            ignored.types = ["Convolution", "GroupConvolution", "ConvolutionBackpropData"]  # They would stay in float.
            model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM, ignored_scope=ignored)
        openvino.save_model(model, file, compress_to_fp16=False)
        return file

    def types_in(self, part: OnnxPart, run: RunPart) -> Counter[str]:
        return types_in(_compiled(run))


def _compiled(run: RunPart) -> openvino.CompiledModel:
    assert isinstance(run, OnArrays) and isinstance(run.run, OpenVinoModel)
    return run.run.compiled


class OpenVinoMode(RuntimeMode):
    runtime = OpenVino

    def build_generation(self, model: Any, work: GenerationWork) -> GenerationProgram:
        check_releases()
        from bench_runner.backends.openvino import generation  # which imports transformers

        return generation.build(self.config, self.context, model, work)
