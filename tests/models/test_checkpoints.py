import argparse
import collections
import json
import os
import re
import shutil
from pathlib import Path

import numpy
import pandas
import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.optim.swa_utils import AveragedModel

from bench_runner.config.planning import digests
from bench_runner.core.errors import UsageError
from bench_runner.models.checkpoints.loading import load_weights
from bench_runner.models.checkpoints.safe_pickle import read_checkpoint
from bench_runner.models.sources.build import build_model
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
@pytest.mark.quick
def test_the_ways_that_people_save_weights(saved, is_zip):
    torch.save(saved, "m.ckpt", _use_new_zipfile_serialization=is_zip)
    model = load()
    assert model.module.weight.eq(3).all() and model.facts["weights"] == "checkpoint"


@pytest.mark.quick
def test_safetensors_whatever_its_name_with_tied_weights_and_a_model_that_has_a_model():
    write("net.py", "from torch import nn\ndef build():\n    tied = nn.Linear(4, 4, bias=False)\n"
          "    return nn.ModuleDict({'model': tied, 'head': tied})\n")  # fmt: skip
    safetensors.torch.save_file(prefixed("module.model."), "m.ckpt")
    assert load(model=["model=custom", "model.target=net.py:build", "model.input=[4]"]).module.head.weight.eq(3).all()


ODD_PATHS = ["epoch=3-step=10.ckpt", "my model (1).ckpt", "é.ckpt", "a,b.ckpt", "~/m.ckpt", "d/../m"]


@pytest.mark.quick
@pytest.mark.parametrize("name", ODD_PATHS)
def test_any_path_is_planned_as_an_absolute_one(monkeypatch, tmp_path, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("d").mkdir()
    torch.save(WEIGHTS, Path(name).expanduser())
    model = config_of(*LINEAR, f"model.checkpoint={name}").model
    monkeypatch.chdir("d")
    assert Path(model.checkpoint).is_absolute() and build_model(model).module.weight.eq(3).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ODD_PATHS)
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


@pytest.mark.quick
def test_never_random_weights_even_if_not_strict():
    torch.save({"other.weight": torch.ones(1)}, "m.ckpt")
    with pytest.raises(ValueError, match="another model's"):
        load("model.strict=false")
    torch.save({"epoch": 3}, "m.ckpt")
    with pytest.raises(ValueError, match=r"holds no weights.*Its keys: epoch"):
        load()


def network(value=None):
    """With buffers, nested layers, and a layer that has a wrapper's name."""
    inner = nn.ModuleDict({"conv_in": nn.Conv1d(2, 3, 1), "norm": nn.BatchNorm1d(3)})
    module = nn.ModuleDict({"model": inner, "blocks": nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))})
    for tensor in module.state_dict().values() if value else ():
        tensor.fill_(value)
    return module


def state(value, prefix=""):
    return network(value).state_dict(prefix=prefix)


def averages(prefix="", dot="."):
    return {prefix + key.replace(".", dot): value.data for key, value in network(2).named_parameters()}


def loaded(saved, key=None, strict=True):
    """The values of the parameters, and the warnings."""
    torch.save(saved, "m.ckpt")
    module = network()
    facts = load_weights(module, read_checkpoint(Path("m.ckpt"), trust=False), "m.ckpt", strict, key)
    assert facts["weights"] == "checkpoint" and module.model.norm.running_mean.ne(0).all()
    return torch.cat([p.flatten() for p in module.parameters()]).unique().tolist(), " ".join(facts.get("warnings", ()))


def with_wrapped_parts():
    module = network(1)
    module.blocks[0] = torch.compile(module.blocks[0], backend="eager")
    module["model"] = nn.DataParallel(module.model)
    return module


@pytest.mark.parametrize(
    "save",
    [
        lambda: with_wrapped_parts().state_dict(),
        lambda: {"state_dict": with_wrapped_parts().state_dict(prefix="net._orig_mod.")},
        lambda: {k.replace("1.", "1._checkpoint_wrapped_module."): v for k, v in state(1).items()},
        lambda: state(1, "net."),
        lambda: state(1, "system.generator.0."),
        lambda: state(1) | {"epoch": 3, "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}},
        lambda: {"G": state(1), "D": {key: torch.ones(7) for key in state(1)}},
        lambda: (state(1), 3),
        lambda: {"trainer": {"models": [state(1)]}},
        lambda: AveragedModel(network(1)).state_dict(),
    ],
)
@pytest.mark.quick
def test_one_set_loads_under_any_wrapper_prefix_or_key(save):
    assert loaded(save()) == ([1], "")


@pytest.mark.quick
def test_plain_weights_load_into_a_model_with_wrapped_parts():
    module = with_wrapped_parts()
    assert load_weights(module, state(5), "m", strict=True) == {"weights": "checkpoint"}
    assert all(p.eq(5).all() for p in module.parameters())


@pytest.mark.quick
def test_layers_that_differ_only_by_a_wrappers_name_keep_their_own_weights():
    module = nn.Linear(1, 1, bias=False)
    module.module = nn.Linear(1, 1, bias=False)
    load_weights(module, {"module.weight": torch.ones(1, 1), "module.module.weight": torch.zeros(1, 1)}, "m", True)
    assert (module.weight.item(), module.module.weight.item()) == (1, 0)


STEP = torch.tensor(9)
WITH_AN_AVERAGE = {
    "plain": lambda: {"ema": state(2), "model": state(1)},
    "timm": lambda: {"state_dict": state(1), "state_dict_ema": state(2, "module.")},
    "basicsr": lambda: {"params_ema": state(2), "params": state(1)},
    "swa_utils": lambda: {"net": state(1), "model_ema": AveragedModel(network(2)).state_dict()},
    "lightning": lambda: {"state_dict": state(2, "ema.module.") | state(1, "model.") | {"ema.n_averaged": STEP}},
    "ema_pytorch": lambda: {"ema": state(1, "online_model.") | state(2, "ema_model.") | {"step": STEP}},
    "torch_ema": lambda: {"model": state(1), "ema": {"decay": 0.9, "shadow_params": list(averages().values())}},
    "ldm": lambda: {"state_dict": state(1, "model.") | averages("model_ema.", "") | {"model_ema.decay": STEP}},
    "ldm_unet": lambda: {"state_dict": state(1, "model.unet.") | averages("model_ema.unet", "")},
    "mmcv": lambda: {"state_dict": state(1) | averages("ema_", "_")},
    "demucs": lambda: {"state": state(1), "ema_batch_0": {"state": averages(), "count": 3}},
    "flat": lambda: state(1) | state(2, "EMA."),
}


@pytest.mark.parametrize("form", WITH_AN_AVERAGE)
@pytest.mark.quick
def test_averaged_weights_are_mentioned_and_can_be_chosen(form):
    saved = WITH_AN_AVERAGE[form]()
    values, warning = loaded(saved)
    plain, average = re.fullmatch(r"The weights are the checkpoint's '(.+)'\. .*_key.*: '(.+)'\.", warning).groups()
    assert values == [1] and loaded(saved, plain) == ([1], "")
    assert loaded(saved, average) == loaded(saved, "ema") == ([2], "")


@pytest.mark.quick
def test_the_plain_weights_do_not_overwrite_a_tied_average():
    tied = nn.Linear(4, 4, bias=False)
    module = nn.Sequential(tied, tied)
    saved = {"model": prefixed("0.") | prefixed("1."), "ema": {"shadow_params": [torch.zeros(4, 4)]}}
    load_weights(module, saved, "m", True, "ema")
    assert tied.weight.eq(0).all()


@pytest.mark.quick
def test_what_an_average_lacks_or_lies_beside_the_prefix_is_named():
    some = {key: value for key, value in averages().items() if key != "blocks.1.bias"}
    filled = "'model' fills in 1 of the parameters, which 'ema' lacks."
    assert loaded({"model": state(1), "ema": some}, "ema") == ([1, 2], filled)
    assert "left out: criterion.scale." in loaded(state(1, "net.") | {"criterion.scale": torch.ones(1)})[1]
    with pytest.raises(ValueError, match=r"1 unexpected \(head.scale\)"):
        loaded(state(1, "net.") | {"net.head.scale": torch.ones(1)})


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    "saved", [{"teacher": state(1), "student": state(2)}, state(1, "teacher.") | state(2, "student.")]
)
@pytest.mark.quick
def test_among_equal_sets_none_is_guessed(saved, strict):
    for key, problem in ((None, "several sets"), ("ema", "no set of weights named 'ema'")):
        with pytest.raises(ValueError, match=rf"{problem}.*model\.checkpoint_key to one of: 'teacher', 'student'\."):
            loaded(saved, key, strict)
    assert loaded(saved, "student", strict) == ([2], "")


def test_the_key_is_part_of_the_experiment(sweep, cli):
    torch.save({"model": WEIGHTS, "ema": {"weight": torch.zeros(4, 4)}}, "m.ckpt")
    assert load("model.checkpoint_key=ema").module.weight.eq(0).all()
    ema, plain, absent = sweep(*LINEAR, "model.checkpoint=m.ckpt", "model.checkpoint_key=ema,model,1e3")
    assert ema["status"] == plain["status"] == "ok" and ema["signature"] != plain["signature"]
    assert "named '1e3'" in absent["error"] and "'model', 'ema'" in absent["error"]
    assert "Give model.checkpoint" in cli(*LINEAR, "model.checkpoint_key=ema", code=2).err


SHARDED = [*known("small_convnet", "[batch,3,8,8]"), "suite=inference"]


def save_shards(folder, suffix, last_value=3):
    """As `save_pretrained` does. Returns the index."""
    save = safetensors.torch.save_file if suffix == "safetensors" else torch.save
    weights = build_model(config_of(*SHARDED).model).module.state_dict()
    files = {key: f"model-0000{1 + (key == '5.bias')}-of-00002.{suffix}" for key in weights}
    index = write(f"{folder}/model.{suffix}.index.json", json.dumps({"metadata": {}, "weight_map": files}))
    for file, value in zip(sorted(set(files.values())), (3, last_value), strict=True):
        save({key: torch.full_like(weights[key], value) for key in files if files[key] == file}, f"{folder}/{file}")
    return index


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_shards_load_and_enter_the_signature_by_their_content(cli, suffix):
    def signature(path):
        return experiment(*QUICK, *SHARDED, f"model.checkpoint={path}").signature

    index = save_shards("a", suffix)
    assert all(p.eq(3).all() for p in load(model=SHARDED, file=index).module.parameters())
    cli(*QUICK, *SHARDED, "model.checkpoint=a")
    first = pandas.read_parquet("outputs/results.parquet").signature[0]
    shutil.copytree("a", "b")
    assert first == signature(index) == signature("b")
    save_shards("a", suffix, last_value=4)
    assert signature(index) != first and "was replaced" in cli("reproduce", first, code=2).err
    cli("reproduce", first, "model.checkpoint=b")
    assert pandas.read_parquet("outputs/results.parquet").signature.tolist() == [first] * 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda index, shard: shard.unlink(), "00002.safetensors, which does not exist"),
        (lambda index, shard: os.truncate(shard, shard.stat().st_size - 1), "00002.safetensors is cut off"),
        (lambda index, shard: os.truncate(index, 50), "nor a whole index"),
        (lambda index, shard: index.write_text('{"weight_map": {"a": 1}}'), "nor a whole index"),
        (lambda index, shard: index.unlink(), "Name one weights file or index. It holds model-00001"),
    ],
)
@pytest.mark.quick
def test_damaged_shards_are_refused_while_planning(damage, message):
    damage(save_shards("a", "safetensors"), Path("a/model-00002-of-00002.safetensors"))
    with pytest.raises(UsageError, match=message):
        experiment(*SHARDED, "model.checkpoint=a")


@pytest.mark.quick
def test_one_shard_alone_or_a_shard_of_another_checkpoint():
    index = save_shards("a", "bin")
    with pytest.raises(ValueError, match="one shard of several"):
        load(model=SHARDED, file="a/model-00001-of-00002.bin")
    torch.save(WEIGHTS, "a/model-00002-of-00002.bin")
    with pytest.raises(ValueError, match=r"00002.bin lacks 5.bias"):
        load(model=SHARDED, file=index)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.quick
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
@pytest.mark.quick
def test_a_cut_off_file_in_the_old_format(kept):
    torch.save(WEIGHTS, "m.ckpt", _use_new_zipfile_serialization=False)
    os.truncate("m.ckpt", int(Path("m.ckpt").stat().st_size * kept))
    with pytest.raises(ValueError, match="cut off"):
        load()


@pytest.mark.slow
def test_real_resnet18_weights_load_strictly(on_hub):
    file = on_hub("timm/resnet18.a1_in1k")
    model = load(model=["model=resnet18"], file=file)
    assert torch.equal(model.module.fc.weight, safetensors.torch.load_file(file)["fc.weight"])
    assert model.facts["weights"] == "checkpoint"
