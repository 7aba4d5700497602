"""Imported by a fork server, it exports one small model. Its workers then find the exporter's tables built."""

import functools
import tempfile
from pathlib import Path

import torch
from torch.onnx._internal.exporter._registration import ONNXRegistry

from bench_runner.backends.graph.capture import capture
from bench_runner.backends.graph.cutting import Cutter
from bench_runner.backends.runtime.onnx_files import write_model
from bench_runner.config.precision import Precision

ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
threads = torch.get_num_threads()
torch.set_num_threads(1)  # A thread pool would not survive the fork.
with tempfile.TemporaryDirectory() as folder:
    program = capture(torch.nn.Conv1d(2, 2, 1).eval(), (torch.ones(2, 2, 2),), Precision()).program
    torch.export.save(program, Path(folder, "program.pt2"))
    write_model(Cutter(torch.export.load(Path(folder, "program.pt2"))).cut([]), Path(folder))
torch.set_num_threads(threads)
