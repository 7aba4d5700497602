"""Rewrites a graph of ONNX or OpenVINO so that it takes its weights from the export's one file."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from bench_runner.portable.weights_file import WEIGHTS

if TYPE_CHECKING:
    import onnx

GRAPH_SUFFIXES = (".onnx", ".xml")
AddWeight = Callable[[bytes, Sequence[int]], int]  # takes a tensor's bytes and shape, and returns where they start
_MOST_INLINE_BYTES = 1024  # ONNX Runtime infers shapes only from tensors that lie within the graph.


def move_weights(graph: Path, target: Path, add: AddWeight) -> None:
    """Writes the graph as `target`, with its weights handed to `add`, and removes its former files."""
    rewrite = _rewrite_onnx if graph.suffix == ".onnx" else _rewrite_openvino
    emptied = rewrite(graph, target, add)
    for file in {graph, *emptied} - {target}:
        file.unlink(missing_ok=True)


def _read(file: Path, start: int, length: int) -> bytes:
    with file.open("rb") as stream:
        stream.seek(start)
        return stream.read(length)


def _rewrite_onnx(graph: Path, target: Path, add: AddWeight) -> set[Path]:
    import onnx  # an extra

    model = onnx.load(graph, load_external_data=False)
    emptied = {graph.with_name(f"{graph.name}.data")}  # which is there even if it holds nothing
    nodes = [node for function in model.functions for node in function.node]
    for tensor in (*_tensors_in(model.graph), *_tensors_of(nodes)):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            place = {entry.key: entry.value for entry in tensor.external_data}
            file = graph.parent / place["location"]
            content = _read(file, int(place.get("offset", 0)), int(place.get("length", -1)))
            emptied.add(file)
        elif len(tensor.raw_data) > _MOST_INLINE_BYTES:
            content = tensor.raw_data
        else:
            continue
        tensor.ClearField("raw_data")
        tensor.ClearField("external_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", WEIGHTS), ("offset", add(content, tensor.dims)), ("length", len(content))):
            tensor.external_data.add(key=key, value=str(value))
    target.write_bytes(model.SerializeToString())
    return emptied


def _tensors_in(graph: "onnx.GraphProto") -> Iterator["onnx.TensorProto"]:
    yield from graph.initializer
    yield from _tensors_of(graph.node)


def _tensors_of(nodes: Sequence["onnx.NodeProto"]) -> Iterator["onnx.TensorProto"]:
    """Yields the nodes' constants, and the tensors of their branches and loops."""
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        yield from (attribute.t, *attribute.tensors)
        for graph in (attribute.g, *attribute.graphs):
            yield from _tensors_in(graph)


def _rewrite_openvino(graph: Path, target: Path, add: AddWeight) -> set[Path]:
    tree = ElementTree.parse(graph)
    file = graph.with_suffix(".bin")
    for constant in tree.iterfind(".//layer[@type='Const']/data"):
        content = _read(file, int(constant.attrib["offset"]), int(constant.attrib["size"]))
        shape = [int(size) for size in constant.attrib["shape"].split(",") if size.strip()]
        constant.set("offset", str(add(content, shape)))
    tree.write(target, encoding="utf-8", xml_declaration=True)
    return {file}
