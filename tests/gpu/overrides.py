from importlib import metadata

import pytest

from tests.harness import ROOT, convnet, needs

HAS_PROVIDER = any(metadata.distributions(name="onnxruntime-gpu"))
TENSORRT = pytest.param("tensorrt", marks=needs("tensorrt", "onnxscript"))
CUDA_PROVIDER = pytest.param("onnxruntime", marks=pytest.mark.skipif(not HAS_PROVIDER, reason="needs onnxruntime-gpu"))
CONVNET = [*convnet(width=64), "chunk_size=64", "batch_size=8", "suite=inference"]
ALONE = ["baseline.enabled=false"]


def own(name, shape="[batch,4]"):
    return ["model=custom", f"model.target={ROOT}/tests/gpu/spins.py:{name}", f"model.input={shape}"]
