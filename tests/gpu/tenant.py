"""Another program on the GPU. It runs each line of its input, and answers with the value."""

import json
import sys
import time

import torch

from bench_runner.devices.nvml import Card

matrix, kept = torch.randn(4096, 4096, device="cuda"), []


def hold(size_bytes):
    kept.append(torch.empty(size_bytes, dtype=torch.uint8, device="cuda"))


def process_bytes():
    return Card(str(torch.cuda.get_device_properties(0).uuid)).process_bytes()


def burn(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for _ in range(4):
            matrix @ matrix
        torch.cuda.synchronize()


burn(0.01)
for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)
