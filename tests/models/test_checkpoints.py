import argparse
import collections
import os
import shutil
from pathlib import Path

import numpy
import pandas
import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf

from bench_runner.experiment import digests
from bench_runner.models.sources import build_model
from tests.harness import QUICK, config_of, experiment, known, write

WEIGHTS = {"weight": torch.full((4, 4), 3.0)}
LINEAR = [*known("linear", size=4), "suite=inference"]


def load(*overrides, model=LINEAR, file="m.ckpt"):
    return build_model(config_of(*model, f"model.checkpoint={file}", *overrides).model)


def prefixed(prefix):
    return {prefix + key: value for key, value in WEIGHTS.items()}


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    "saved",
    [
        WEIGHTS,
        {"state_dict": prefixed("model."), "epoch": 3},
        {"model": prefixed("module."), "step": torch.tensor(7)},
        {"state": prefixed("_orig_mod.")},
        {"model_state_dict": prefixed("module._orig_mod.model.")},
        {
            "model": WEIGHTS,
            "args": argparse.Namespace(lr=0.1, out=Path("runs")),
            "cfg": OmegaConf.create({"a": [1, {"b": 2.0}], "c": "${a}"}),
            "best": (numpy.float64(0.5), numpy.arange(3), collections.defaultdict(list, a=[1])),
            "version": torch.__version__,
        },
    ],
    ids=lambda saved: "-".join(saved),
)
def test_the_ways_that_people_save_weights(saved, is_zip):
    torch.save(saved, "m.ckpt", _use_new_zipfile_serialization=is_zip)
    model = load()
    assert model.module.weight.eq(3).all() and model.facts["weights"] == "checkpoint"


def test_safetensors_whatever_its_name_with_tied_weights_and_a_model_that_has_a_model():
    write("net.py", "from torch import nn\ndef build():\n    tied = nn.Linear(4, 4, bias=False)\n"
          "    return nn.ModuleDict({'model': tied, 'head': tied})\n")  # fmt: skip
    safetensors.torch.save_file(prefixed("module.model."), "m.ckpt")
    assert load(model=["model=custom", "model.target=net.py:build", "model.input=[4]"]).module.head.weight.eq(3).all()


@pytest.mark.parametrize(
    "name", ["epoch=3-step=10.ckpt", "my model (1).ckpt", "é.ckpt", "a,b.ckpt", "~/m.ckpt", "d/../m"]
)
def test_any_path_loads_and_is_stored_absolute(cli, monkeypatch, tmp_path, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("d").mkdir()
    torch.save(WEIGHTS, Path(name).expanduser())
    cli(*QUICK, *LINEAR, f"model.checkpoint={name}")
    monkeypatch.chdir("d")
    cli("reproduce", os.listdir("../outputs/xps")[0], "output_dir=../outputs", "workdir=.")  # noqa: PTH208
    assert pandas.read_parquet("../outputs/results.parquet").weights.tolist() == ["checkpoint"] * 2


def test_a_moved_checkpoint_keeps_the_signature_and_a_replaced_one_is_refused(cli):
    torch.save(WEIGHTS, "m.ckpt")
    cli(*QUICK, *LINEAR, "model.checkpoint=m.ckpt")
    signature = pandas.read_parquet("outputs/results.parquet").signature[0]
    shutil.move("m.ckpt", "moved.ckpt")
    assert "m.ckpt is gone" in cli("reproduce", signature, code=2).err
    cli("reproduce", signature, "model.checkpoint=moved.ckpt")
    assert pandas.read_parquet("outputs/results.parquet").signature.tolist() == [signature] * 2

    before = Path("moved.ckpt").stat()
    torch.save({"weight": torch.zeros(4, 4)}, "m.ckpt")
    shutil.copyfile("m.ckpt", "moved.ckpt")
    os.utime("moved.ckpt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "moved.ckpt was replaced" in cli("reproduce", signature, code=2).err
    assert experiment(*QUICK, *LINEAR, "model.checkpoint=moved.ckpt").signature != signature


def test_a_file_is_hashed_once_across_points_and_commands(cli, monkeypatch):
    torch.save(WEIGHTS, "m.ckpt")
    hashed, real = [], digests._hash
    monkeypatch.setattr(digests, "_hash", lambda path: hashed.append(path) or real(path))
    for _ in range(2):
        digests.digests_for.cache_clear()
        cli("-m", *LINEAR, "model.checkpoint=m.ckpt", "batch_size=1,2,3", "dry_run=true")
    assert len(hashed) == 1


def test_keys_that_do_not_match_are_counted_and_listed(sweep):
    model = [*known("small_convnet", "[batch,3,8,8]"), "suite=inference", "model.checkpoint=m.ckpt"]
    state = build_model(config_of(*model[:3]).model).module.state_dict()
    del state["0.bias"], state["1.bias"]
    torch.save(state | {"extra": torch.ones(1), "5.bias": torch.ones(9)}, "m.ckpt")
    strict, lenient = sweep(*model, "model.strict=true,false")
    summary = "2 missing (0.bias, 1.bias); 1 unexpected (extra); 1 misshapen (5.bias is [9] instead of [4])"
    assert strict["status"] == "error" and summary in strict["error"]
    assert (lenient["status"], lenient["weights"]) == ("ok", "partial") and summary in lenient["warnings"]
    assert lenient["checkpoint_mismatch"]["missing"] == ["0.bias", "1.bias"]


def test_never_random_weights_even_if_not_strict():
    torch.save({"other.weight": torch.ones(1)}, "m.ckpt")
    with pytest.raises(ValueError, match="another model's"):
        load("model.strict=false")
    torch.save({"net": WEIGHTS}, "m.ckpt")
    with pytest.raises(ValueError, match=r"holds no weights.*Its keys: net"):
        load()


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_pickle_runs_only_if_trusted():
    torch.save({"model": WEIGHTS, "hook": MakesAFolder()}, "m.ckpt")
    with pytest.raises(ValueError, match=r"mkdir.*model\.trust_checkpoint=true"):
        load()
    assert not Path("ran").exists()
    assert load("model.trust_checkpoint=true").module.weight.eq(3).all() and Path("ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda whole: whole[:-100], "is cut off"),
        (lambda _: safetensors.torch.save(WEIGHTS)[:-1], "is cut off"),
        (lambda _: b"", "is empty"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "Git LFS pointer"),
        (lambda _: b"\n<!DOCTYPE html><html>", "HTML page"),
        (lambda _: b"Entry not found", "neither a PyTorch checkpoint"),
    ],
)
def test_a_file_that_is_no_checkpoint_is_named_for_what_it_is(cli, content, message):
    torch.save(WEIGHTS, "m.ckpt")
    Path("m.ckpt").write_bytes(content(Path("m.ckpt").read_bytes()))
    err = cli(*LINEAR, "model.checkpoint=m.ckpt", code=2).err
    assert "m.ckpt" in err and message in err


@pytest.mark.parametrize("kept", [0.3, 0.95])
def test_a_cut_off_file_in_the_old_format(kept):
    torch.save(WEIGHTS, "m.ckpt", _use_new_zipfile_serialization=False)
    os.truncate("m.ckpt", int(Path("m.ckpt").stat().st_size * kept))
    with pytest.raises(ValueError, match="cut off"):
        load()


def test_real_resnet18_weights_load_strictly(on_hub):
    file = on_hub("timm/resnet18.a1_in1k")
    model = load(model=["model=resnet18"], file=file)
    assert torch.equal(model.module.fc.weight, safetensors.torch.load_file(file)["fc.weight"])
    assert model.facts["weights"] == "checkpoint"
