"""Reads and changes an ONNX graph, for the passes that suit it to ONNX Runtime."""

from typing import Any

import numpy
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass


class Inserter:
    """Adds nodes in front of one, and names them after it."""

    def __init__(self, before: ir.Node) -> None:
        assert before.graph is not None
        self._graph = before.graph
        self._before = before
        self._count = 0

    def __call__(self, operator: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any) -> ir.Value:
        (output,) = self.several(operator, *inputs, outputs=1, domain=domain, **attributes)
        return output

    def several(
        self, operator: str, *inputs: ir.Value | None, outputs: int, domain: str = "", **attributes: Any
    ) -> list[ir.Value]:
        """Adds a node with that many outputs, and returns them."""
        results = [ir.Value(name=self._new_name("value")) for _ in range(outputs)]
        node = ir.node(operator, inputs, attributes, domain=domain, outputs=results, name=self._new_name(operator))
        self._graph.insert_before(self._before, node)
        return results

    def constant(self, values: numpy.ndarray | numpy.generic) -> ir.Value:
        name = self._new_name("constant")
        tensor = ir.tensor(numpy.asarray(values), name=name)
        value = ir.Value(
            name=name, shape=ir.Shape(numpy.shape(values)), type=ir.TensorType(tensor.dtype), const_value=tensor
        )
        self._graph.register_initializer(value)
        return value

    def _new_name(self, kind: str) -> str:
        self._count += 1
        return f"{self._before.name}{kind}{self._count}"


def constant_of(value: ir.Value | None) -> numpy.ndarray | None:
    """Returns the values of a weight or a constant. None for what a call computes."""
    if value is None:
        return None
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None:
        return None
    return tensor.numpy()


def made_by(value: ir.Value | None, operator: str) -> ir.Node | None:
    """Returns the node that gives the value, if it is such an operator."""
    if value is None:
        return None
    node = value.producer()
    if node is not None and node.op_type == operator:
        return node
    return None


def only_user(value: ir.Value, operator: str) -> ir.Node | None:
    """Returns the node that takes the value, if it is such an operator and nothing else needs the value."""
    users = value.consumers()
    if len(users) == 1 and users[0].op_type == operator and not value.is_graph_output():
        return users[0]
    return None


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Gives `new` the users, the name and the type of `old`."""
    name = old.name
    old.name = f"{name}_replaced"
    new.name = name
    new.type = old.type
    new.shape = old.shape
    ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)


def tidy(model: ir.Model) -> None:
    """Removes the nodes and weights that nothing uses any more, and restores the order of the others."""
    RemoveUnusedNodesPass()(model)
    model.graph.sort()
