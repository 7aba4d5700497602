"""Cuts a captured graph into the parts that a runtime takes, and the glue between them, which stays in torch."""

import operator
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.utils import _pytree as pytree

from bench_runner.backends.graph.capture import weight_name
from bench_runner.backends.graph.differing_calls import differing_calls
from bench_runner.backends.graph.guards import condition_of, is_guard
from bench_runner.backends.graph.rewrites import rewrite_for_runtimes
from bench_runner.backends.graph.sizes import (
    InputSizes,
    SizeCalls,
    expression_of,
    size_arguments,
    traced_size,
    without_guards,
)
from bench_runner.portable.glue import Glue
from bench_runner.portable.shapes import ShapeRange
from bench_runner.portable.users_lines import line_of_node
from bench_runner.portable.whole_call import WholeCall

aten = torch.ops.aten
_HEAVY = re.compile(r"aten\.(.*conv.*|linear|bilinear|matmul|.*mm|einsum|.*attention.*|lstm|gru|rnn_.*)\.")
_RANDOM = re.compile(r"aten\.(rand.*|normal.*|uniform.*|bernoulli.*|multinomial|poisson|exponential|.*dropout)\.")


@dataclass(frozen=True)
class GraphPart:
    """A part of a graph that a runtime computes."""

    module: GraphModule  # returns a tuple
    example: tuple[Tensor, ...]
    layers: dict[str, str]  # the model's layer that each of its weights belongs to
    sizes: InputSizes | None = None  # if its nodes have fake tensors as their values, whose axes may be dynamic


@dataclass(frozen=True)
class Cut:
    """A graph as parts for a runtime, and the glue that calls them."""

    glue: Glue
    parts: list[GraphPart]
    in_torch: dict[str, str]  # the operators that no part could take, each with a line that calls it
    whole: WholeCall | None = None  # if the glue only calls one part, and checks guards


def kind_of_call(node: Node) -> str:
    """The operator with its types and axes, which is what a runtime takes or refuses."""
    values = [source.meta.get("val") for source in node.all_input_nodes]
    types = [f"{value.dtype}:{value.dim()}" for value in values if isinstance(value, Tensor)]
    options = [argument for argument in (*node.args, *node.kwargs.values()) if isinstance(argument, str)]
    sizes = sorted({type(size).__name__ for size in size_arguments(node)})
    return " ".join([str(node.target), *types, *options, *sizes])


def _with_items(node: Node) -> list[Node]:
    """A call, and the nodes that take its tuple of results apart."""
    return [node, *(user for user in node.users if user.target is operator.getitem)]


def _is_for_runtime(stage: int) -> bool:
    return stage % 2 == 0


class Cutter:
    """Cuts one graph, as often as a runtime refuses further calls."""

    def __init__(self, program: ExportedProgram, shapes: ShapeRange | None = None) -> None:
        """`shapes` is the range that the program holds for, if it has dynamic axes."""
        self._signature = program.graph_signature
        self._graph = Graph()
        copies: dict[Node, Node] = {}
        self._graph.output(self._graph.graph_copy(program.graph, copies))
        by_name = {node.name: copy for node, copy in copies.items()}
        self._inputs: list[Node] = []
        self._changing: dict[str, Node] = {}  # the inputs and buffers that a call writes to, by the signature's name
        self._held: dict[Node, Any] = {}  # weights, and what follows from them alone
        self._layers: dict[Node, str] = {}
        self._read_signature(program, by_name)
        self._sizes = InputSizes(self._inputs, shapes)
        self._sizes.inline(self._graph)
        with without_guards(node.meta["val"] for node in self._inputs):
            rewrite_for_runtimes(self._graph, self._layers, self._sizes)
        self._fold()
        self._calls = [node for node in self._graph.nodes if node.op == "call_function" and node not in self._held]
        self._differing = differing_calls(self._calls)

    def cut(self, refused: Collection[str]) -> Cut:
        """`refused` has the kinds of call that the runtime does not take, and the names of single calls."""
        stays = {node for node in self._calls if node.name in refused or kind_of_call(node) in refused}
        stays |= set(filter(self._must_stay, self._calls))
        stages = self._stages(stays)
        taken = set(filter(_is_for_runtime, stages))
        if any(map(_is_heavy, self._calls)):
            # Handing over costs more than a runtime saves on a few elementwise operators.
            taken = {stage for stage in taken if any(map(_is_heavy, stages[stage]))}
        groups = [(nodes, stage in taken) for stage, nodes in sorted(stages.items())]
        first_calls = [node for node in self._calls if node in stays and node.target is not operator.getitem]
        first_calls = [node for node in first_calls if not is_guard(node)]
        in_torch: dict[str, str] = {}
        for node in sorted(first_calls, key=lambda node: not _is_heavy(node)):
            in_torch.setdefault(str(node.target).removesuffix(".default"), line_of_node(node))
        parts = [self._part(nodes) for nodes, is_part in groups if is_part]
        return Cut(self._glue(groups), parts, in_torch, self._whole_call(groups))

    def one_of_each_call(self) -> dict[str, GraphPart]:
        """For each kind of call, a part with only that call, to find out which kinds a runtime refuses."""
        calls = [node for node in self._calls if not self._must_stay(node) and node.target is not operator.getitem]
        kinds = {kind_of_call(node): node for node in calls}
        return {kind: self._part(_with_items(node)) for kind, node in kinds.items()}

    def _read_signature(self, program: ExportedProgram, by_name: dict[str, Node]) -> None:
        written = {spec.target for spec in self._signature.output_specs if spec.kind != OutputKind.USER_OUTPUT}
        for spec in self._signature.input_specs:
            node = by_name[spec.arg.name]
            name = spec.target or spec.arg.name
            if name in written:
                self._changing[name] = node
            if spec.kind == InputKind.USER_INPUT:
                self._inputs.append(node)
                continue
            value = program.state_dict[name] if name in program.state_dict else program.constants[name]
            self._held[node] = value.detach() if isinstance(value, Tensor) else value
            if spec.kind == InputKind.PARAMETER and self._held[node].dim() > 1:
                self._layers[node] = weight_name(name).rpartition(".")[0]
        for node in self._graph.find_nodes(op="get_attr"):  # the branches of a torch.cond
            self._held[node] = program.graph_module.get_submodule(str(node.target))

    def _fold(self) -> None:
        """Computes in advance each call that depends on weights alone."""
        changing = set(self._changing.values())
        for node in self._graph.nodes:
            sources = node.all_input_nodes
            is_fixed = all(source in self._held and source not in changing for source in sources)
            is_fixed = is_fixed and not size_arguments(node)
            if node.op == "call_function" and _is_empty(node):  # A runtime refuses many calls on nothing.
                value = node.meta["val"]
                self._held[node] = torch.empty(value.shape, dtype=value.dtype, device=value.device)
            elif node.op == "call_function" and is_fixed and not _RANDOM.match(str(node.target)):
                args, kwargs = map_arg((node.args, node.kwargs), self._held.__getitem__)
                self._held[node] = node.target(*args, **kwargs)
                if layers := [self._layers[source] for source in sources if source in self._layers]:
                    self._layers[node] = layers[0]

    def _must_stay(self, node: Node) -> bool:
        values = pytree.tree_leaves([involved.meta.get("val") for involved in (node, *node.all_input_nodes)])
        if node in self._differing or is_guard(node):
            return True
        return bool(_RANDOM.match(str(node.target))) or not all(map(self._is_ordinary, values))

    def _is_ordinary(self, value: Any) -> bool:
        """Whether it is a real, dense tensor whose shape does not depend on values."""
        is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_complex()
        return is_dense and all(isinstance(size, int) or self._sizes.follows(size) for size in value.shape)

    def _stages(self, stays: set[Node]) -> dict[int, list[Node]]:
        """The calls by stage. Even stages can go to the runtime, and odd ones stay in torch.

        Each call is as early as it can be, which makes the fewest stages.
        """
        stage: dict[Node, int] = {}
        for node in self._calls:
            stage[node] = max((stage.get(source, 0) for source in node.all_input_nodes), default=0)
            is_item = node.target is operator.getitem  # A tuple is not handed over.
            if not is_item and _is_for_runtime(stage[node]) == (node in stays):
                stage[node] += 1
        # What needs only the input waits until it is used, so that both branches of a hybrid model share a part.
        for node in reversed(self._calls):
            if not stage[node] and node.target is not operator.getitem:
                together = _with_items(node)
                uses = (stage.get(user, 0) for member in together for user in member.users if user not in together)
                stage |= dict.fromkeys(together, min(uses, default=0) // 2 * 2)
        stages: dict[int, list[Node]] = {}
        for node in self._calls:
            stages.setdefault(stage[node], []).append(node)
        return stages

    def _borders(self, nodes: list[Node]) -> tuple[list[Node], list[Node]]:
        """A part's inputs, and its outputs."""
        inside = set(nodes)
        changing = set(self._changing.values())
        sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)
        inputs = [source for source in sources if source not in self._held or source in changing]
        symbols = {
            symbol for node in nodes for size in size_arguments(node) for symbol in expression_of(size).free_symbols
        }
        for symbol in sorted(symbols, key=self._sizes.names.__getitem__):
            source = self._sizes.source_of(symbol, preferred=inputs)
            if source not in inputs:  # The part takes it only for its shape.
                inputs.append(source)
        outputs = [node for node in nodes if not inside.issuperset(node.users)]
        return inputs, outputs

    def _part(self, nodes: list[Node]) -> GraphPart:
        inputs, outputs = self._borders(nodes)
        graph = Graph()
        root = nn.Module()
        copies = {node: graph.placeholder(node.name) for node in inputs}
        for node in inputs:
            copies[node].meta["val"] = node.meta["val"]
        layers = {}

        def copy_of(node: Node) -> Node:
            if node not in copies:
                name = f"weight_{len(copies)}"
                root.register_buffer(name, self._held[node].contiguous())
                copies[node] = graph.get_attr(name)
                copies[node].meta["val"] = node.meta["val"]
                if node in self._layers:
                    layers[name] = self._layers[node]
            return copies[node]

        size_calls = SizeCalls(graph, inputs, copy_of)
        for node in nodes:
            copies[node] = size_calls.copy(node)
        graph.output(tuple(copies[node] for node in outputs))
        values = [node.meta["val"] for node in inputs]
        example = tuple(torch.zeros(list(map(traced_size, x.shape)), dtype=x.dtype, device=x.device) for x in values)
        return GraphPart(GraphModule(root, graph).eval(), example, layers, self._sizes)

    def _whole_call(self, groups: Sequence[tuple[list[Node], bool]]) -> WholeCall | None:
        """The glue as plain data, if all that it does is to call one part and check its guards."""
        parts = [nodes for nodes, is_part in groups if is_part]
        in_torch = [node for nodes, is_part in groups if not is_part for node in nodes]
        if len(parts) != 1 or self._changing or not all(map(is_guard, in_torch)):
            return None
        inputs, outputs = self._borders(parts[0])
        results = [result for result in self._results() if isinstance(result, Node)]
        conditions = [condition_of(node) for node in in_torch if node.target is aten._assert_async.msg]
        if not {*results, *(scalar for scalar, _, _ in conditions)} <= set(outputs):
            return None
        return WholeCall(
            inputs=[self._inputs.index(node) for node in inputs],
            values=[outputs.index(node) for node in results],
            conditions=[(outputs.index(scalar), test, message) for scalar, test, message in conditions],
        )

    def _results(self) -> list[Any]:
        results: Any = self._graph.output_node().args[0]
        return list(results)

    def _glue(self, groups: list[tuple[list[Node], bool]]) -> Glue:
        """The code around the parts. `groups` has the calls of each stage, and whether the stage is a part."""
        graph = Graph()
        held: list[Any] = []
        parts = graph.placeholder("parts")
        constants = graph.placeholder("constants")
        copies = {node: graph.placeholder(node.name) for node in self._inputs}

        def item(of: Node, place: int) -> Node:
            return graph.call_function(operator.getitem, (of, place))

        def copy_of(node: Node) -> Node:
            if node not in copies:
                copies[node] = item(constants, len(held))
                held.append(self._held[node])
            return copies[node]

        size_calls = SizeCalls(graph, self._inputs, copy_of)
        count = 0
        for nodes, is_part in groups:
            if is_part:
                inputs, outputs = self._borders(nodes)
                call = graph.call_function(operator.call, (item(parts, count), *map(copy_of, inputs)))
                copies |= {node: item(call, place) for place, node in enumerate(outputs)}
                count += 1
            else:
                for node in nodes:
                    copies[node] = size_calls.copy(node)
        results = list(zip(self._signature.output_specs, self._results(), strict=True))
        values = {}
        for place, (_, result) in enumerate(results):
            if not isinstance(result, Node):
                continue
            values[place] = copy_of(result)
            if self._changing:  # The result may be a view of the state that is written to below.
                values[place] = graph.call_function(aten.clone.default, (values[place],))
        for place, (spec, _) in enumerate(results):
            if spec.kind != OutputKind.USER_OUTPUT:
                graph.call_function(aten.copy_.default, (copy_of(self._changing[spec.target]), values.pop(place)))
        graph.output(list(values.values()))
        code = graph.python_code("self")
        return Glue(code.src, code.globals, held, keeps_state=bool(self._changing))


def _is_empty(node: Node) -> bool:
    value = node.meta.get("val")
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    return all(isinstance(size, int) for size in value.shape) and 0 in value.shape


def _is_heavy(node: Node) -> bool:
    return bool(_HEAVY.match(str(node.target)))
