import json
import re

import pytest
import torch

from bench_runner.core.errors import UsageError
from bench_runner.models.sources.build import build_model
from tests.harness import column, config_of, experiment, write

SMALL = ["chunk_size=64", "batch_size=2", "timing.iterations=1"]


@pytest.mark.slow
def test_a_pretrained_hf_model_is_pinned_and_runs(sweep, on_hub):
    pytest.importorskip("transformers")
    on_hub("microsoft/resnet-50")
    (row,) = sweep("model=hf", "model.name=microsoft/resnet-50", *SMALL, "suite=inference")
    assert (row["parameters"], row["weights"], row["output_shape"]) == (25_557_032, "pretrained", [2, 1000])
    assert re.fullmatch("[0-9a-f]{40}", row["config"]["model"]["revision"])


SEGFORMER = {"model_type": "segformer", "architectures": ["SegformerForSemanticSegmentation"], "depths": [1] * 4}


def test_hf_segmentation_from_a_config_alone(sweep):
    pytest.importorskip("transformers")
    write("seg/config.json", json.dumps(SEGFORMER))
    rows = sweep("model=hf", "model.name=seg", "model.pretrained=false", "model.num_classes=7", *SMALL)
    assert column(rows, "status") == ["ok", "ok"], column(rows, "error")
    assert (rows[0]["output_shape"], rows[0]["weights"]) == ([2, 7, 16, 16], "random")


def test_a_saved_hf_model_enters_by_content_and_no_layer_is_left_random():
    transformers = pytest.importorskip("transformers")
    headless = transformers.ResNetModel(transformers.ResNetConfig(depths=[1], hidden_sizes=[8]))
    for folder in ("one", "other"):
        headless.save_pretrained(folder)
    assert experiment("model=hf", "model.name=one").signature == experiment("model=hf", "model.name=other").signature
    with pytest.raises(ValueError, match="no weights for 2 keys, such as classifier"):
        build_model(config_of("model=hf", "model.name=one", "model.task=classification").model)


def test_a_saved_hf_models_weights_count_once(sweep):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(depths=[1], hidden_sizes=[512], layer_type="basic")
    transformers.ResNetForImageClassification(config).save_pretrained("saved")
    rows = sweep("model=hf", "model.name=saved", "chunk_size=8", "suite=inference", "optimize=default,channels_last")
    kept = [row["peak_memory_bytes"] - row["step_memory_bytes"] for row in rows]
    assert kept == pytest.approx(column(rows, "model_bytes"), rel=0.05)


@pytest.mark.slow
def test_timm(sweep, on_hub):
    pytest.importorskip("timm")
    rows = sweep("model=timm", "model.name=resnet18", "model.num_classes=10", *SMALL)
    assert column(rows, "status") == ["ok", "ok"] and rows[0]["output_shape"] == [2, 10]
    with pytest.raises(UsageError, match="Did you mean resnet18"):
        experiment("model=timm", "model.name=resnt18")

    file = on_hub("timm/resnet18.a1_in1k")
    theirs = build_model(config_of("model=timm", "model.name=resnet18", "model.pretrained=true").model)
    builtin = build_model(config_of("model=resnet18", f"model.checkpoint={file}").model)
    x = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(builtin.module.eval()(x), theirs.module.eval()(x))


@pytest.mark.slow
def test_torchvision(sweep):
    pytest.importorskip("torchvision")
    rows = sweep("model=torchvision", "model.name=resnet18,lraspp_mobilenet_v3_large", "model.num_classes=5", *SMALL)
    assert column(rows, "status") == ["ok"] * 4, column(rows, "error")
    assert column(rows, "output_shape")[::2] == [[2, 5], [2, 5, 64, 64]]


@pytest.mark.slow
def test_torchvision_weights_are_pinned_and_our_resnet50_computes_the_same(tmp_path, monkeypatch):
    torchvision = pytest.importorskip("torchvision")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    config = config_of("model=torchvision", "model.name=resnet50", "model.pretrained=true").model
    assert (config.revision, config.weights_from) == ("IMAGENET1K_V2", "resnet50-11ad3fa6.pth")
    file = write(f"hub/checkpoints/{config.weights_from}", "")
    torch.save(torchvision.models.resnet50().state_dict(), file)
    builtin = build_model(config_of("model=resnet50", f"model.checkpoint={file}").model)
    x = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(builtin.module.eval()(x), build_model(config).module.eval()(x))
