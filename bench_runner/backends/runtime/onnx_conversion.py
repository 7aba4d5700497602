"""Converts a part of a cut graph to ONNX."""

import logging
import random
from collections.abc import Mapping
from typing import Any, Self

import sympy
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ExportGraphSignature, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from bench_runner.backends.graph.cutting import GraphPart
from bench_runner.backends.graph.ranges import guards_of
from bench_runner.backends.graph.recurrent import whole_recurrent_layers
from bench_runner.backends.graph.sizes import InputSizes, expression_of, shape_env_of, user_inputs, without_guards

_OPSET_WITH_BF16 = 22  # Before it, convolutions and pooling have no bf16.
_SIZES_TRIED = 64


def convert(part: GraphPart, input_names: list[str], output_names: list[str]) -> torch.onnx.ONNXProgram:
    """Returns the part in ONNX, not yet optimized. It is traced again only if the converter lacks an operator."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists each operator of torchvision that it lacks.

    def in_onnx(program: ExportedProgram) -> torch.onnx.ONNXProgram:
        types = (getattr(node.meta.get("val"), "dtype", None) for node in program.graph.nodes)
        converted = torch.onnx.export(
            program,
            input_names=input_names,
            output_names=output_names,
            opset_version=_OPSET_WITH_BF16 if torch.bfloat16 in types else None,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
        assert converted is not None
        return converted

    if part.sizes is None:
        return in_onnx(torch.export.export(part.module, part.example, strict=False))
    inputs = [node.meta["val"] for node in part.module.graph.find_nodes(op="placeholder")]
    try:
        with without_guards(inputs), whole_recurrent_layers():
            return in_onnx(_AsItIs.of(part))
    except torch.onnx.OnnxExporterError as error:
        print(f"A part is traced again for ONNX. {str(error.__cause__).strip()[:200]}")
    if shape_env_of(inputs) is None:
        return in_onnx(torch.export.export(part.module, part.example, strict=False))
    dynamic = [
        {axis: Dim.AUTO for axis, size in enumerate(x.shape) if expression_of(size).free_symbols} for x in inputs
    ]
    with whole_recurrent_layers(only_in_onnx=True):
        program = torch.export.export(part.module, part.example, dynamic_shapes=dynamic, strict=False)
        converted = in_onnx(program)
    _require_same_range(program, inputs, part.sizes)
    return converted


class _AsItIs(ExportedProgram):
    """A part that is not traced again. Its graph has no side effects, and its nodes have their shapes already."""

    @classmethod
    def of(cls, part: GraphPart) -> Self:
        graph = Graph()
        copies: dict[Node, Node] = {}
        specs = []
        weights = {}
        for node in part.module.graph.find_nodes(op="get_attr"):
            name = str(node.target)
            weights[name] = part.module.get_buffer(name)
            copies[node] = graph.placeholder(node.name)
            specs.append(InputSpec(InputKind.BUFFER, TensorArgument(copies[node].name), name, persistent=True))
        for node in part.module.graph.find_nodes(op="placeholder"):
            copies[node] = graph.placeholder(node.name)
            specs.append(InputSpec(InputKind.USER_INPUT, TensorArgument(copies[node].name), None))
        for node, copy in copies.items():
            copy.meta = dict(node.meta)
        results: Any = graph.graph_copy(part.module.graph, copies)
        graph.output(results)
        returned = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in results]
        structures = pytree.tree_structure((part.example, {})), pytree.tree_structure(tuple(results))
        call = ModuleCallEntry("", ModuleCallSignature([], [], *structures))
        return cls(nn.Module(), graph, ExportGraphSignature(specs, returned), weights, {}, [call])

    def validate(self) -> None:
        """The graph was validated when it was captured."""

    def run_decompositions(self, decomp_table: Mapping[Any, Any] | None = None, *_: Any, **__: Any) -> Self:
        lacking = {str(node.target) for node in self.graph.nodes if node.target in (decomp_table or {})}
        if lacking:
            raise NotImplementedError(f"The converter must decompose {', '.join(sorted(lacking))}.")
        return self


def _require_same_range(program: ExportedProgram, inputs: list[Tensor], sizes: InputSizes) -> None:
    """Raises if converting has assumed more about the sizes than the capture did, as a decomposition may."""
    pairs = [
        (expression_of(traced), expression_of(captured))
        for node, x in zip(user_inputs(program), inputs, strict=True)
        for traced, captured in zip(node.meta["val"].shape, x.shape, strict=True)
    ]
    meanings = {traced: captured for traced, captured in pairs if traced.is_Symbol}
    guards = [guard for guard in guards_of(program) if not isinstance(guard, sympy.Ne)]  # Those are about strides.
    guards = [guard.xreplace(meanings) for guard in guards]
    guards += [sympy.Eq(traced.xreplace(meanings), captured) for traced, captured in pairs]
    guards = [guard for guard in guards if guard is not sympy.true]
    assert sizes.shapes is not None
    draws = random.Random(0)
    for attempt in range(_SIZES_TRIED):
        # The first is the largest call.
        tried = {
            name: draws.randint(least if attempt else most, most) for name, (least, most) in sizes.shapes.bounds.items()
        }
        values = {symbol: sympy.Integer(tried[name]) for symbol, name in sizes.names.items()}
        is_traceable = all(captured.xreplace(values) >= 2 for _, captured in pairs if captured.free_symbols)
        if not is_traceable or not sizes.shapes.covers(sizes.shapes.shapes_at(tried)):
            continue
        for guard in guards:
            if guard.xreplace(values) is sympy.false:
                raise NotImplementedError(f"In ONNX, the part would hold only where {guard}.")
