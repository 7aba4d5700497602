"""int8 for `compile` and `aot` on an x86 CPU, through torchao's quantizer of graphs. It takes convolutions too."""

import copy
from collections import Counter
from collections.abc import Collection
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._dynamo.utils import counters
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
from torchao.utils import should_reduce_range

from bench_runner.backends.artifact_cache import name_for
from bench_runner.backends.graph.cached import CachedGraph
from bench_runner.backends.graph.capture import forget_lines, weight_name
from bench_runner.backends.int8.repair import Int8Search
from bench_runner.backends.quantization_job import QuantizationJob
from bench_runner.backends.workload import Workload
from bench_runner.config.precision import Precision
from bench_runner.portable.int8_graph import Int8Graph

aten = torch.ops.aten
_LAYERS = (aten.conv1d.default, aten.conv2d.default, aten.linear.default)


def quantize(job: QuantizationJob, module: nn.Module, workload: Workload) -> nn.Module:
    """Returns the module's graph with simulated int8, which Inductor fuses into real int8 kernels."""
    context = job.context
    inputs = workload.example.tensors
    torch._inductor.config.freezing = True
    export = CachedGraph(context.job_cache, context.name_of(module), module, workload, Precision())
    samples = cache(partial(context.calibration, inputs))
    listed = context.job_cache.get(f"layers-{export.name}", lambda _: {"all": _layers_of(export.program)})
    layers = listed.facts["all"]

    @cache
    def simulated(float_layers: frozenset[str]) -> nn.Module:
        quantizer = x86.X86InductorQuantizer()
        is_narrow = should_reduce_range(torch.device("cpu"))
        quantizer.set_global(x86.get_default_x86_inductor_quantization_config(reduce_range=is_narrow))
        for layer in float_layers:
            quantizer.set_module_name_qconfig(f"model.{layer}", None)
        observed = prepare_pt2e(copy.deepcopy(export.program).module(), quantizer)
        for batch in samples():
            observed(*(x.clone() for x in batch))
        return convert_pt2e(observed)

    def trial(float_layers: Collection[str]) -> nn.Module:
        return Int8Graph(simulated(frozenset(float_layers)), export.form)

    choice = Int8Search(job.config, context, module, export.name, layers, samples, trial).choose()

    def save(folder: Path) -> None:
        program = torch.export.export(simulated(frozenset(choice.float_layers)), inputs, strict=False)
        forget_lines(program)
        program.example_inputs = None  # An export holds this file, and the example may be the user's.
        torch.export.save(program, folder / "program.pt2")

    name = name_for(export.name, context.calibration_name, sorted(choice.float_layers))
    saved = context.job_cache.get(f"int8-{name}", save)
    job.note_int8(choice, export.graph.seconds + saved.seconds)
    job.after_compiling.append(partial(_note_types, job, name, len(layers)))
    file = saved.folder / "program.pt2"
    quantized = Int8Graph(torch.export.load(file).module(), export.form)
    quantized.file = file
    context.quantized_names[quantized] = name
    return quantized


def _layers_of(program: torch.export.ExportedProgram) -> list[str]:
    """Returns the names of the convolutions and linear layers, in the order that the graph calls them."""
    names = program.graph_signature.inputs_to_parameters
    weights = (names.get(node.args[1].name) for node in program.graph.nodes if node.target in _LAYERS)
    return list(dict.fromkeys(weight_name(name).rpartition(".")[0] for name in weights if name))


def _note_types(job: QuantizationJob, name: str, layers: int) -> None:
    """Records the int8 kernels that Inductor made. Only the process that compiled has its counts."""

    def count(_: Path) -> dict[str, Any]:
        kernels = sum(number for key, number in counters["inductor"].items() if key.endswith("ary_lower_count"))
        return +Counter(int8=kernels, fp32=layers - kernels)

    job.note_types(job.context.measurement_cache.get(f"types-{name}", count).facts)
