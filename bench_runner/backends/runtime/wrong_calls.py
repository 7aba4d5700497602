"""Locates the calls of a cut graph that a runtime computes wrongly in fp32, given an input on which it differs."""

import math
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import getitem
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Interpreter, Node, map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from bench_runner.backends.graph.cutting import Cut, GraphPart
from bench_runner.backends.runtime.onnx_files import write_part
from bench_runner.backends.runtime.runtime import Runtime
from bench_runner.portable.glue import RunPart
from bench_runner.verify.checks.difference import Difference

NO_VERDICT = (MemoryError, OSError, torch.OutOfMemoryError)  # These say nothing of an operator.
_ROUNDING = 2**-22  # what a right operator may be off by, in each value
_TIMES_ROUNDING = 5  # An error is rounding's if that alone gives a fifth of it.
_SHARE_FOR_ONE_CALL = 0.2  # of the limit
_MOST_VALUES = 2**26  # in the inputs of the calls that are tried alone
_PRODUCT = re.compile(r"conv|mm|matmul|linear|einsum")


@dataclass(frozen=True)
class WrongCalls:
    """Tries pieces of a graph in a runtime, on the values that torch computes for them."""

    runtime: Runtime
    limit: float  # of a relative error

    def locate(self, cut: Cut, inputs: Sequence[Tensor]) -> list[str]:
        """Returns the names of wrong calls. There are none if the model merely amplifies rounding."""
        found = []
        for part, tensors in zip(cut.parts, _inputs_of_parts(cut, inputs), strict=True):
            error = self._error_of(part.module, tensors)
            if error > self.limit and error > _TIMES_ROUNDING * _error_by_rounding(part.module, tensors):
                found += self._wrong_alone(part.module, tensors) or self._first_wrong(part.module, tensors)
        return found

    def _wrong_alone(self, module: GraphModule, inputs: Sequence[Tensor]) -> list[str]:
        """Tries each distinct call on its exact inputs. One graph holds them all, side by side."""
        calls = _DistinctCalls(module)
        calls.run(*inputs)
        errors = self._errors_of(*calls.side_by_side())
        if errors is None:
            return []
        limit = _SHARE_FOR_ONE_CALL * self.limit
        wrong = {kind for kind, error in zip(calls.kinds_of_outputs, errors, strict=True) if error > limit}
        return [name for name, kind in calls.kinds.items() if kind in wrong]

    def _first_wrong(self, module: GraphModule, inputs: Sequence[Tensor]) -> list[str]:
        """Bisects for the call from which on the results differ. That finds calls which are wrong only once fused."""
        calls = [node for node in module.graph.nodes if node.op == "call_function"]
        values = _Types(module)
        values.run(*inputs)
        calls = [node for node in calls if node in values.tensors]
        right = 0
        wrong = len(calls)
        while wrong - right > 1:
            middle = (right + wrong) // 2
            start = _up_to(calls[middle - 1], module, values.tensors)
            error = self._error_of(start, inputs)
            if error > self.limit and error > _TIMES_ROUNDING * _error_by_rounding(start, inputs):
                wrong = middle
            else:
                right = middle
        node = calls[wrong - 1]
        if node.target is getitem:
            node = node.all_input_nodes[0]
        return [node.name]

    def _error_of(self, module: GraphModule, inputs: Sequence[Tensor]) -> float:
        return max(self._errors_of(module, inputs) or [math.inf])

    def _errors_of(self, module: GraphModule, inputs: Sequence[Tensor]) -> list[float] | None:
        """Returns the error of each output in the runtime. None if the runtime fails on the graph."""
        example = tuple(x.clone(memory_format=torch.contiguous_format) for x in inputs)
        try:
            with tempfile.TemporaryDirectory(dir=self.runtime.context.measurement_cache.folder) as folder:
                run = self.runtime.load(write_part(GraphPart(module, example, {}), Path(folder, "trial.onnx")))
                actual = run(*example)
        except NO_VERDICT:
            raise
        except Exception:
            return None
        return _errors(actual, module(*example))


def _errors(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    return [Difference.of([x], [y]).error for x, y in zip(actual, expected, strict=True)]


def _inputs_of_parts(cut: Cut, inputs: Sequence[Tensor]) -> list[list[Tensor]]:
    """Runs the graph wholly in torch, and returns what each part was given."""
    given: list[list[Tensor]] = []

    def in_torch(part: GraphPart, *tensors: Tensor) -> Any:
        given.append([x.clone(memory_format=torch.contiguous_format) for x in tensors])
        return part.module(*given[-1])

    runs: list[RunPart] = [partial(in_torch, part) for part in cut.parts]
    glue = replace(cut.glue, constants=tree_map_only(Tensor, torch.clone, cut.glue.constants))  # It may hold a state.
    glue.around(runs)(*(x.clone() for x in inputs))
    return given


class _Rounding(Interpreter):
    """Runs a graph with each result off by about as much as another order of its sums would make it."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self._generator = torch.Generator().manual_seed(0)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        result = target(*args, **kwargs)
        if target is getitem or getattr(target, "is_view", False):
            return result
        return tree_map_only(Tensor, self._moved, result)

    def _moved(self, x: Tensor) -> Tensor:
        if not x.is_floating_point() or torch.equal(x, x.round()):  # Whole numbers are exact in any order.
            return x
        factors = torch.empty(x.shape).uniform_(1 - _ROUNDING, 1 + _ROUNDING, generator=self._generator)
        return x * factors.to(x)


def _error_by_rounding(module: GraphModule, inputs: Sequence[Tensor]) -> float:
    """Returns how far rounding alone moves the graph's outputs."""
    errors = _errors(_Rounding(module).run(*inputs), module(*inputs))
    return max((error for error in errors if math.isfinite(error)), default=0.0)


class _Types(Interpreter):
    """Notes which nodes of a graph give a tensor."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.tensors: set[Node] = set()

    def run_node(self, n: Node) -> Any:
        result = super().run_node(n)
        if isinstance(result, Tensor):
            self.tensors.add(n)
        return result


def _up_to(last: Node, module: GraphModule, tensors: set[Node]) -> GraphModule:
    """Returns the start of a graph, which returns the tensors that the rest would read."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node is last:
            break
    calls = [node for node in copies if node.op == "call_function" and node in tensors]
    graph.output(tuple(copies[node] for node in calls if node is last or not copies.keys() >= node.users.keys()))
    return GraphModule(module, graph).eval()


class _DistinctCalls(Interpreter):
    """Runs a graph, and copies each distinct call into a graph in which none feeds another."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.kinds: dict[str, str] = {}  # of each node, by its name. Those of one kind stay in torch together.
        self.kinds_of_outputs: list[str] = []
        self._tried: set[str] = set()
        self._copy = Graph()
        self._first = self._copy.placeholder("unused")
        self._weights = nn.Module()
        self._inputs: list[Tensor] = []
        self._outputs: list[Node] = []

    def run_node(self, n: Node) -> Any:
        result = super().run_node(n)
        if n.op != "call_function" or n.target is getitem:
            return result
        arguments = self.fetch_args_kwargs_from_env(n)
        with_shapes = repr((n.target, tree_map_only(Tensor, lambda x: (x.dtype, x.shape), arguments)))
        self.kinds[n.name] = with_shapes
        if not _PRODUCT.search(str(n.target)):  # One wrong product must not take all the others with it.
            self.kinds[n.name] = repr((n.target, tree_map_only(Tensor, lambda x: (x.dtype, x.dim()), arguments)))
        has_room = sum(x.numel() for x in self._inputs) < _MOST_VALUES
        has_tensors = any(isinstance(leaf, Tensor) for leaf in tree_leaves(result))
        if with_shapes not in self._tried and has_room and has_tensors:
            self._tried.add(with_shapes)
            self._add(n, result)
        return result

    def _add(self, node: Node, result: Any) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), self._source_like)
        copy = self._copy.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
        outputs = [copy]
        if not isinstance(result, Tensor):
            items = [user.args[1] for user in node.users if user.target is getitem and user.users]
            outputs = [self._copy.call_function(getitem, (copy, item)) for item in items]
        self._outputs += outputs
        self.kinds_of_outputs += [self.kinds[node.name]] * len(outputs)

    def _source_like(self, source: Node) -> Any:
        value = self.env[source]
        if not isinstance(value, Tensor):
            return value
        if source.op == "get_attr":
            self._weights.register_buffer(source.name, value)
            return self._copy.get_attr(source.name)
        self._inputs.append(value)
        with self._copy.inserting_before(self._first):
            return self._copy.placeholder(f"given_{len(self._inputs)}")

    def side_by_side(self) -> tuple[GraphModule, list[Tensor]]:
        """Returns the graph of the distinct calls, and its inputs."""
        self._copy.erase_node(self._first)
        self._copy.output(tuple(self._outputs))
        return GraphModule(self._weights, self._copy).eval(), self._inputs
