"""ResNet-50 as each library's own manual runs it, with nothing of bench-runner.

Usage: by_hand.py NAME THREADS. It calibrates on photographs.npy, and keeps its files in the current folder. For each
number that it reads it takes that many steps, and prints their median time.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy
import torch
import transformers

name, threads = sys.argv[1], int(sys.argv[2])
answers, sys.stdout = sys.stdout, sys.stderr
photographs = numpy.load("photographs.npy")
x, is_int8 = photographs[0], name.endswith("int8")
OPENVINO = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}


def exported():
    if not Path("model.onnx").exists():
        model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50", return_dict=False)
        torch.onnx.export(model.eval(), (torch.from_numpy(x),), "model.onnx", input_names=["x"], external_data=False)
    return "model.onnx"


def in_onnxruntime():
    import onnxruntime
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = ({"x": one} for one in photographs)

        def get_next(self):
            return next(self.feeds, None)

    if is_int8 and not Path("int8.onnx").exists():
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(exported(), "int8.onnx", Reader(), per_channel=True, activation_type=unsigned)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession("int8.onnx" if is_int8 else exported(), options)
    return lambda: session.run(None, {"x": x})


def in_openvino():
    import nncf
    import openvino

    if is_int8 and not Path("int8.xml").exists():
        quantized = nncf.quantize(openvino.convert_model(exported()), nncf.Dataset(photographs))
        openvino.save_model(quantized, "int8.xml", compress_to_fp16=False)
    compiled = openvino.compile_model("int8.xml" if is_int8 else exported(), "CPU", OPENVINO)
    return lambda: compiled(x)


def in_optimum():
    from optimum import intel

    kind, folder = intel.OVModelForImageClassification, Path(name.replace(" ", "-"))
    if not folder.exists():
        model = kind.from_pretrained("microsoft/resnet-50", export=True, compile=False)
        if is_int8:
            options = intel.OVConfig(quantization_config=intel.OVQuantizationConfig(num_samples=len(photographs)))
            samples = [{"pixel_values": one} for one in photographs]
            intel.OVQuantizer(model).quantize(ov_config=options, calibration_dataset=nncf_dataset(samples))
        model.save_pretrained(folder)
    model = kind.from_pretrained(folder, compile=False, ov_config=dict(OPENVINO))
    model.reshape(1, 3, *x.shape[2:])
    model.compile()
    pixels = torch.from_numpy(x)
    return lambda: model(pixel_values=pixels)


def nncf_dataset(samples):
    import nncf
    from optimum.intel.openvino import OVCalibrationDataset

    return OVCalibrationDataset(nncf.Dataset(samples))


step = {"onnxruntime": in_onnxruntime, "openvino": in_openvino, "optimum-intel": in_optimum}[name.split()[0]]()
for line in sys.stdin:
    seconds = []
    for _ in range(int(line)):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    print(statistics.median(seconds), file=answers, flush=True)
