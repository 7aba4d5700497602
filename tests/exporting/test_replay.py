"""The export of a replay, from its calls to `check` and to a program without torch."""

import json
import random
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

import bench_runner
from bench_runner.exporting import check
from bench_runner.models.sources.hf.spec import HfModel
from bench_runner.run import local
from bench_runner.run.workers.pool import WorkerPool
from tests.exporting.folders import BRIEFLY, python
from tests.harness import needs, write
from tests.hub.tiny import WORDS, saved

IN_NUMPY = """
import sys
sys.path.insert(0, "out")
import model, numpy
net = model.load(framework="numpy")
ids = numpy.array([[2, 5, 6, 7, 3], [2, 8, 3, 0, 0]])
print(net(ids, attention_mask=ids > 0, token_type_ids=0 * ids)["logits"].tolist())
assert "torch" not in sys.modules
"""
# A fault that only the shortest texts show. No real one is that short.
FAULT = """

class ByShape(ByShape):
    def __call__(self, *inputs):
        output = super().__call__(*inputs)
        return {"logits": output["logits"] + 1} if inputs[0].shape[1] == 1 else output
"""


def write_lines(name, seed):
    chance = random.Random(seed)
    write(name, "\n".join(" ".join(chance.choices(WORDS[5:], k=chance.randint(2, 14))) for _ in range(24)))


@pytest.fixture
def with_transformers(warm_server, monkeypatch):
    """One fork server for all commands, which imports transformers only once."""
    with WorkerPool([*HfModel.needs, "transformers.pipelines"]) as pool:
        for module in (local, check):
            monkeypatch.setattr(module, "WorkerPool", lambda *_, **__: nullcontext(pool))
        yield


@pytest.mark.slow
@needs("onnxruntime", "transformers")
def test_a_replay_is_exported_for_its_range_of_sizes(exported_from, with_transformers):
    import torch
    import transformers

    write_lines("lines.txt", seed=0)
    write_lines("unseen.txt", seed=1)
    name = "BertForSequenceClassification"
    model = saved(name, vocab_size=20_000, hidden_size=64, intermediate_size=2048, initializer_range=0.2)
    replay = ["suite=replay", "verify.input=lines.txt", "suite.replay.batch_sizes=[1,3]"]
    claim = exported_from(*model, *replay, "optimize=onnxruntime")
    assert claim["applies"] and claim["has_numpy_form"] and claim["relative_error"] < 1e-4
    assert claim["calls"] == sum(sizes["calls"] for sizes in claim["by_size"]) == 12
    model_alone = (claim["baseline_time_s"] - claim["preparation_s"]) / claim["model_speedup"]
    assert claim["speedup"] == pytest.approx(claim["baseline_time_s"] / (model_alone + claim["preparation_s"]))
    assert "model.apply(pipe.model)" in Path("out/README.md").read_text()
    assert "pipeline" in json.loads(Path("out/export.json").read_text())["overhead_of"]

    held = sum(file.stat().st_size for file in Path("out").rglob("*") if file.is_file())
    assert held < 1.1 * Path(name, "model.safetensors").stat().st_size
    modules = {file.stem for file in Path("out").glob("support_*/*.py")}
    assert not modules & {"separator", "tracks", "training", "in_tensorrt", "in_openvino"}
    assert "torch" not in Path("out/requirements-numpy.txt").read_text()
    ids = torch.tensor([[2, 5, 6, 7, 3], [2, 8, 3, 0, 0]])
    expected = getattr(transformers, name).from_pretrained(name)(ids, ids > 0).logits
    torch.testing.assert_close(torch.tensor(json.loads(python("-c", IN_NUMPY))), expected, rtol=1e-4, atol=1e-4)

    shutil.rmtree(name)
    checked = bench_runner.check("out", "verify.input=unseen.txt", *BRIEFLY, progress=False)
    assert checked["input"] == "unseen.txt" and checked["verified_items"] == 24 and checked["speedup"]
    with next(Path("out").glob("support_*/routing.py")).open("a") as routing:
        routing.write(FAULT)
    checked = bench_runner.check("out", *BRIEFLY, progress=False)
    assert checked["input"] == "made-up input" and "At the edge" in checked["problem"]
