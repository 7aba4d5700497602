import math

import pytest
import torch

from bench_runner.core import extras
from bench_runner.core.errors import UsageError
from bench_runner.models.nets.waveunet import WaveUNet
from bench_runner.models.sources.build import build_model
from bench_runner.models.tasks import Classification, Segmentation, Separation
from tests.harness import column, config_of, write


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("resnet18", 11_689_512),
        ("resnet50", 25_557_032),
        pytest.param("htdemucs", 26_899_536, marks=pytest.mark.slow),
        pytest.param("hdemucs", 83_637_832, marks=pytest.mark.slow),
        pytest.param("demucs", 133_753_064, marks=pytest.mark.slow),
    ],
)
def test_parameter_counts(name, count):
    if "demucs" in name:
        pytest.importorskip("demucs")
    assert sum(p.numel() for p in build_model(config_of(f"model={name}").model).module.parameters()) == count


@pytest.mark.quick
def test_resnet_has_torchvisions_key_names():
    keys = build_model(config_of("model=resnet50").model).module.state_dict()
    assert {"conv1.weight", "layer1.0.downsample.1.running_var", "layer4.2.bn3.bias", "fc.weight"} <= set(keys)
    assert len(keys) == 320


@pytest.mark.parametrize("length", [1, 7, 148, 149, 4410])
@pytest.mark.quick
def test_waveunet_takes_any_length(length):
    assert WaveUNet(2, 3, 1)(torch.randn(2, 2, length)).shape == (2, 4, 2, length)


@pytest.mark.parametrize(
    "line",
    [
        "model=resnet18 chunk_size=32 batch_size=2",
        "model=segnet chunk_size=45x70",
        "model=waveunet model.width=4 chunk_size=0.1s model.loss=mse",
        "model=hdemucs +model.kwargs.channels=4 chunk_size=0.2s",
        "model=demucs +model.kwargs.channels=4 chunk_size=0.2s",
    ],
)
def test_models_infer_and_train(sweep, line):
    if "demucs" in line:
        pytest.importorskip("demucs")
    rows = sweep(*line.split())
    assert column(rows, "status") == ["ok", "ok"], column(rows, "error")
    if line.endswith("0.2s"):
        assert rows[0]["chunk_samples"] == 8820
        assert rows[0]["realtime_factor"] == pytest.approx(0.2 / rows[0]["time_s"])


def test_htdemucs_does_more_work_for_a_longer_chunk(sweep):
    pytest.importorskip("demucs")
    model = ["model=htdemucs", "+model.kwargs={channels:8,t_layers:1}"]
    short, long = sweep(*model, "suite=inference", "chunk_size=0.25s,1s")
    assert 3 < long["step_memory_bytes"] / short["step_memory_bytes"] < 6


@pytest.mark.quick
def test_a_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(extras.EXTRA_OF_MODULE, "absent_library", "demucs")
    with pytest.raises(UsageError, match=r"pip install '\.\[demucs\]'"):
        extras.require("absent_library", "model=x")


@pytest.mark.quick
def test_segmentation_resizes_logits_and_ignores_255():
    logits = torch.tensor([0.0, math.log(3)]).view(1, 2, 1, 1)
    labels = torch.tensor([[[1, 255], [255, 1]]])
    assert Segmentation().loss(logits, labels).item() == pytest.approx(-math.log(0.75))


@pytest.mark.quick
def test_class_255_of_a_thousand_is_a_class():
    assert Classification().loss(torch.zeros(1, 1000), torch.tensor([255])).item() == pytest.approx(math.log(1000))


@pytest.mark.quick
def test_separation_trims_the_sources_to_their_centre():
    sources = torch.tensor([9.0, 1, 3, 9, 9])
    assert Separation("l1").loss(torch.zeros(2), sources) == 2
    assert Separation("mse").loss(torch.zeros(2), sources) == 5


BUILD = "import torch\ndef build(scale=1):\n    return torch.nn.Linear(4, SIZE * scale, bias=False)\n"


@pytest.mark.parametrize(
    ("target", "imports"),
    [
        ("lab/model.py:build", "from utils import SIZE"),
        ("lab/my net (é), v2.py:build", "from utils import SIZE"),
        ("lab/random.py:build", "from utils import SIZE"),
        ("lab/nets/deep.py:build", "from .sizes import SIZE"),
        ("lab/nets/deep.py:build", "from nets.sizes import SIZE"),
        ("lab/nets/deep.py:build", "from sizes import SIZE"),
        ("lab.nets.deep:build", "from .sizes import SIZE"),
    ],
)
def test_a_users_model_imports_its_neighbours(sweep, target, imports):
    for file in ("lab/utils.py", "lab/nets/sizes.py", "lab/nets/__init__.py"):
        write(file, "SIZE = 3\n")
    write(target.split(":")[0] if ".py" in target else "lab/nets/deep.py", f"{imports}\n{BUILD}")
    (row,) = sweep(
        "model=custom", f"model.target={target}", "model.input=[batch,4]", "+model.kwargs.scale=2", "suite=inference"
    )
    assert row["parameters"] == 24, row["error"]


def test_lazy_and_frozen_layers_are_counted_truly(sweep):
    layers = "nn.Sequential(nn.LazyLinear(2), nn.Linear(2, 1).requires_grad_(False))"
    write("net.py", f"from torch import nn\nbuild = lambda: {layers}")
    rows = sweep("model=custom", "model.target=net.py:build", "model.input=[batch,4]", "precision=fp16")
    assert [(row["status"], row["parameters"], row["trainable_parameters"]) for row in rows] == [("ok", 13, 10)] * 2


@pytest.mark.parametrize(("name", "message"), [("biuld", "Did you mean build?"), ("build", "returned int")])
def test_a_wrong_factory_is_named(sweep, name, message):
    write("net.py", "def build():\n    return 3\n")
    (row,) = sweep("model=custom", f"model.target=net.py:{name}", "model.input=[batch,4]", "suite=inference")
    assert row["status"] == "error" and message in row["error"]
