"""Converts a transformers model as an expert would in a short script: with dynamic axes, and in int8 as well."""

from pathlib import Path

import torch


class Flat(torch.nn.Module):
    """Takes one list of tensors, since torch.export has no dynamic shapes for keywords."""

    def __init__(self, net, names, outputs):
        super().__init__()
        self.net = net
        self.names = names
        self.outputs = outputs

    def forward(self, tensors):
        output = self.net(**dict(zip(self.names, tensors, strict=True)))
        return tuple(output[name] for name in self.outputs)


def write_onnx(net, example, outputs, file):
    tensors = list(example.values())
    dynamic = [[torch.export.Dim.AUTO] * x.dim() for x in tensors]
    program = torch.export.export(Flat(net, list(example), outputs).eval(), (tensors,), dynamic_shapes=(dynamic,))
    torch.onnx.export(program, f=file, input_names=list(example), verbose=False)


def write_int8(source, file):
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(source)
    del model.graph.value_info[:]  # The quantizer infers other shapes than the exporter did.
    quantize_dynamic(model, file, op_types_to_quantize=["MatMul"], per_channel=True)


def write_openvino(net, example, outputs, file):
    """Through OpenVINO's own converter, which reads a trace."""
    import openvino

    class Positional(Flat):
        def forward(self, *tensors):
            return super().forward(tensors)

    with torch.no_grad():
        model = openvino.convert_model(Positional(net, list(example), outputs), example_input=tuple(example.values()))
    for port, name in zip(model.inputs, example, strict=True):
        port.tensor.set_names({name})
    openvino.save_model(model, file, compress_to_fp16=False)


def sessions_of(net, example, outputs, folder, with_int8=True):
    """For each precision, the hand-written sides of users_programs.py, by name."""
    folder = Path(folder).absolute()
    if not folder.exists():
        unfinished = folder.with_suffix(".unfinished")
        unfinished.mkdir(parents=True, exist_ok=True)
        write_onnx(net, example, outputs, unfinished / "fp32.onnx")
        write_openvino(net, example, outputs, unfinished / "fp32.xml")
        if with_int8:
            write_int8(unfinished / "fp32.onnx", unfinished / "int8.onnx")
        unfinished.rename(folder)
    return {
        "fp32": {"ONNX Runtime": f"onnxruntime:{folder}/fp32.onnx", "OpenVINO": f"openvino:{folder}/fp32.xml"},
        "int8": {"ONNX Runtime": f"onnxruntime:{folder}/int8.onnx"},
    }
