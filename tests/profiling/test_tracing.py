import subprocess
import sys

TRACE = """
import torch
from bench_runner.profiling.layers import tracing

tracing.start_trace(with_cuda=False)
tracing.set_recording(True)
torch.ones(2)
print("aten::ones" in [event.name() for event in tracing.stop_trace().events()])
"""


def test_a_trace_prints_nothing():
    """It takes a fresh process, since the first trace of a process decides what all print."""
    done = subprocess.run([sys.executable, "-c", TRACE], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("True\n", "")
