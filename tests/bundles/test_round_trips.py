"""A bundle runs in another folder with an empty store, whatever has become of the originals."""

import importlib.util
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import bench_runner
from bench_runner.config.pickle_file import import_folders
from bench_runner.models.sources.build import build_model
from tests.bundles.projects import CUSTOM, LINEAR, all_text, delete, file_names, inside, members, spoil
from tests.harness import QUICK, ROOT, config_of, needs, write, write_track
from tests.repository import git
from tests.separation.test_msst import TINY, msst

FROM = ["--from", "../study.zip", "--trust"]
SAME = ["signature", "benchmark", "status", "parameters", "weights", "peak_memory_bytes"]


def figures(columns=SAME):
    table = bench_runner.load()
    assert set(table.status) == {"ok"}, table.error.tolist()
    return table[columns].values.tolist()


def commit_all():
    git("init")
    git("add", ".")
    git("-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "all")


STUDY = """\
# @package _global_
defaults:
  - override /model: custom
  - override /suite: inference
name: study
model:
  target: nets/net.py:build
  input: [batch, 4]
hydra:
  sweeper:
    params:
      +model.kwargs.width: 2,3
"""
NET = """\
import json, pathlib, torch
from sizes import FACTOR
def build(width):
    extra = json.loads((pathlib.Path(__file__).parent / "shape.json").read_text())["extra"]
    more = len(torch.load("weights/more.pt"))
    return torch.nn.Linear(4, width * FACTOR + extra + more)
"""


def test_a_sweep_of_an_experiment_file_runs_without_its_originals_and_travels_on(cli, tmp_path):
    with inside("alice"):
        write("conf/experiment/study.yaml", STUDY)
        write("nets/net.py", NET)
        write("nets/sizes.py", "FACTOR = 1\n")
        write("nets/shape.json", '{"extra": 100}')
        write(".gitignore", "weights/\n")
        commit_all()
        write("nets/sizes.py", "FACTOR = 10\n")
        Path("weights").mkdir()
        torch.save(torch.zeros(1000), "weights/more.pt")
        torch.save(torch.zeros(1), "weights/unused.pt")
        cli("-m", "--config-dir", "conf", "+experiment=study", *QUICK)
        theirs = figures([*SAME, "git_commit", "git_dirty", "source_hash"])
        write("nets/sizes.py", "FACTOR = 7\n")
        assert "weights/more.pt" in cli("bundle", "study", "--out", "../study.zip").out
    assert [row[3] for row in theirs] == [5 * 1120, 5 * 1130]
    assert "unused.pt" not in file_names("study.zip") and str(tmp_path) not in all_text("study.zip")

    spoil("alice")
    with inside("bob"):
        git("init")
        out = cli("reproduce", "study", *FROM).out
        assert figures([*SAME, "git_commit", "git_dirty", "source_hash"]) == theirs
        assert "theirs (old)" in out and "environment is the same" in out and "source is the same" in out
        assert not bench_runner.load().warnings.str.contains("snapshot").any()
        assert "bundles" not in git("status", "--porcelain", "-uall")
        packed = bench_runner.bundle(theirs[1][0], "../again.zip")
    assert packed["signatures"] == [theirs[1][0]]

    delete("alice")
    delete("bob")
    with inside("carol"):
        table = bench_runner.reproduce(None, source="../again.zip", trust=True, progress=False)
        (rerun,) = table.attrs["reproduction"]["rows"]
        assert rerun["changed_environment"] == rerun["changed_settings"] == {} and rerun["changed_sources"] == []
        cli("reproduce", theirs[1][0])
        assert figures() == [theirs[1][: len(SAME)]] * 2


@needs("msst")
def test_an_msst_checkout_with_uncommitted_code_and_a_checkpoint(cli, tmp_path):
    with inside("alice"):
        (package,) = importlib.util.find_spec("msst").submodule_search_locations
        shutil.copytree(package, "fork/msst", ignore=shutil.ignore_patterns("__pycache__"))
        with inside("fork"):
            commit_all()
        with Path("fork/msst/utils/settings.py").open("a") as file:
            file.write(
                "\n_get_model = get_model_from_config\n"
                "def get_model_from_config(*arguments):\n"
                "    import torch\n"
                "    model, config = _get_model(*arguments)\n"
                "    model.gain = torch.nn.Parameter(torch.ones(77))\n"
                "    return model, config\n"
            )
        write("tiny.yaml", TINY)
        weights = build_model(config_of(*msst(), "suite=inference").model).module.state_dict()
        torch.save(weights | {"gain": torch.ones(77)}, "vocals.ckpt")
        cli(*QUICK, *msst(), "model.root=fork", "model.checkpoint=vocals.ckpt", "suite=inference", "chunk_size=256")
        theirs = figures([*SAME, "git_dirty"])
        cli("bundle", theirs[0][0], "--out", "../study.zip")
    assert theirs[0][4] == "checkpoint" and theirs[0][-1] is True
    assert str(tmp_path) not in all_text("study.zip") and b"einops==" in members("study.zip")["requirements.txt"]
    delete("alice")
    with inside("bob"):
        report = json.loads(cli("reproduce", theirs[0][0], *FROM, "--format", "json").out)
        assert figures([*SAME, "git_dirty"]) == theirs
    (rerun,) = report["rows"]
    assert rerun["old"]["machine"] == rerun["new"]["machine"] and rerun["changed_sources"] == []


PATHS = """\
import sys, torch
sys.path.insert(0, {lib!r})
def build(table, others):
    import shapes
    sizes = [len(torch.load(file)) for file in (table, others[0], {fixed!r})]
    return torch.nn.Linear(4, shapes.WIDTH + sum(sizes))
"""


def test_absolute_paths_in_arguments_and_in_code_lead_into_the_bundle(cli, tmp_path):
    with inside("alice/disk") as disk:
        for name, size in {"table.pt": 10, "other.pt": 100, "fixed.pt": 1000}.items():
            torch.save(torch.zeros(size), name)
    with inside("alice/project") as project:
        write("lib/shapes.py", "WIDTH = 1\n")
        write("net.py", PATHS.format(lib=f"{project}/lib/", fixed=f"{disk}/fixed.pt"))
        cli(*QUICK, *CUSTOM, f"+model.kwargs.table={disk}/table.pt", f"+model.kwargs.others=[{disk}/other.pt]")
        theirs = figures()
        cli("bundle", theirs[0][0], "--out", tmp_path / "study.zip")
    spoil("alice")
    with inside("bob"):
        cli("reproduce", *FROM)
        cli("reproduce", "--from", shutil.copy("outputs/results.parquet", "copy.parquet"), "--trust", "dry_run=true")
        assert figures() == theirs and theirs[0][3] == 5 * 1111
        assert bench_runner.bundle(theirs[0][0], "../again.zip")["left_out"] == []


@pytest.mark.slow
def test_a_package_from_pythonpath_travels_and_comes_before_the_senders(start, tmp_path):
    def run(*words):
        process = start(*words, env={"PYTHONPATH": f"{Path(bench_runner.__file__).parents[1]}:{tmp_path}/alice/lib"})
        _, err = process.communicate()
        assert process.returncode == 0, err

    write("alice/lib/blocks/__init__.py", "from blocks.sizes import WIDTH\n")
    write("alice/lib/blocks/sizes.py", "WIDTH = 7\n")
    with inside("alice/project"):
        write("net.py", "import blocks, torch\ndef build():\n    return torch.nn.Linear(4, blocks.WIDTH)\n")
        run(*QUICK, *CUSTOM, "name=study")
        run("bundle", "study", "--out", tmp_path / "study.zip")
        theirs = figures([*SAME, "source_hash"])
    spoil("alice")
    with inside("bob"):
        run("reproduce", *FROM)
        assert figures([*SAME, "source_hash"]) == theirs


def test_a_hydra_project_with_a_variant_of_its_checkpoint_and_a_real_input(cli, tmp_path):
    with inside("alice"):
        write("project/net.py", LINEAR)
        write("project/conf/model.yaml", "_target_: net.build\n")
        for name in ("first.pt", "second.pt"):
            torch.manual_seed(0)
            torch.save(torch.nn.Linear(4, 2).state_dict(), name)
        torch.save(torch.ones(1, 4), "input.pt")
        model = ["model=hydra", "model.config=project/conf/model.yaml", "model.input=[batch,4]", "suite=inference"]
        variants = ["model.checkpoint=first.pt,second.pt", "variants=[model.checkpoint]", "verify.input=input.pt"]
        cli("-m", *QUICK, *model, *variants, "verify.enabled=true", "name=study")
        theirs = figures([*SAME, "verification", "verified_on"])
        cli("bundle", "study", "--out", "../study.zip")
    assert str(tmp_path) not in all_text("study.zip")
    spoil("alice")
    with inside("bob"):
        cli("reproduce", *FROM)
        assert str(figures([*SAME, "verification", "verified_on"])) == str(theirs)


def test_a_module_that_benchmark_was_given(cli):
    with inside("alice"):
        table = bench_runner.benchmark(torch.nn.Linear(4, 3), torch.ones(2, 4), *QUICK, "suite=inference")
        theirs = figures()
        bench_runner.bundle(table.signature[0], "../study.zip")
    delete("alice")
    with inside("bob") as bob:
        cli("reproduce", *FROM)
        assert figures() == theirs
        pickle = json.loads(bench_runner.load().config[0])["model"]["pickle"]
        assert import_folders(Path(pickle)) == [str(bob)]


@pytest.mark.slow
def test_a_scripts_recording(cli):
    with inside("alice"):
        write("run.py", "import torch\nnet = torch.nn.Linear(4, 3).eval()\nfor n in (1, 2): net(torch.ones(n, 4))\n")
        cli(*QUICK, "name=study", "--", sys.executable, "run.py")
        theirs = figures()
        cli("bundle", "study", "--out", "../study.zip")
    delete("alice")
    with inside("bob"):
        cli("reproduce", *FROM)
        assert figures() == theirs


@pytest.mark.slow
@needs("transformers")
def test_a_folder_of_transformers(cli, tmp_path):
    import transformers

    with inside("alice"):
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=3)
        transformers.ResNetForImageClassification(config).save_pretrained("tuned")
        write("tuned/optimizer.pt", "state")
        cli(*QUICK, "model=hf", "model.name=./tuned", "chunk_size=32", "suite=inference", "name=study")
        theirs = figures()
        cli("bundle", "study", "--out", "../study.zip")
    assert "optimizer.pt" not in file_names("study.zip") and str(tmp_path) not in all_text("study.zip")
    spoil("alice")
    with inside("bob"):
        cli("reproduce", *FROM)
        assert figures() == theirs


@needs("demucs")
def test_a_dora_experiment_on_a_track(cli, tmp_path):
    from tests.separation.test_dora import CONF

    with inside("alice"):
        write("repo/conf/config.yaml", CONF)
        write("repo/outputs/xps/97d170e1/.argv.json", "[]")
        write_track("song", torch.rand(4, 4000).numpy(), channels=1)
        model = ["model=dora", "model.root=repo", "model.sig=97d170e1", "chunk_size=0.25s"]
        cli(*QUICK, *model, "suite=track", "suite.track.file=song/bass.wav", "suite.track.shifts=0", "name=study")
        theirs = figures([*SAME, "track_s"])
        cli("bundle", "study", "--out", "../study.zip")
    assert "drums.wav" not in file_names("study.zip") and str(tmp_path) not in all_text("study.zip")
    spoil("alice")
    with inside("bob"):
        cli("reproduce", *FROM)
        assert figures([*SAME, "track_s"]) == theirs


def test_shards_and_a_replay_of_a_copy_of_the_data(cli):
    with inside("alice"):
        write("net.py", "import torch\ndef build():\n    return torch.nn.Conv2d(3, 2, 1)\n")
        shards = {"weight": "1.bin", "bias": "2.bin"}
        write("weights/model.bin.index.json", json.dumps({"weight_map": shards}))
        for name, tensor in torch.nn.Conv2d(3, 2, 1).state_dict().items():
            torch.save({name: tensor}, f"weights/{shards[name]}")
        shutil.copytree(ROOT / "tests/compatibility/766b866/photos", "photos")
        model = [*CUSTOM, "model.input=[batch,3,chunk,chunk]", "chunk_size=8", "model.checkpoint=weights"]
        cli(*QUICK, *model, "suite=replay", "verify.input=photos", "name=study")
        theirs = figures([*SAME, "calls"])
        cli("bundle", "study", "--out", "../study.zip")
    assert "0.png" not in file_names("study.zip")
    shutil.copytree("alice/photos", "bob/pictures")
    spoil("alice")
    with inside("bob"):
        assert "verify.input=PATH" in cli("reproduce", *FROM, code=2).err
        cli("reproduce", *FROM, "verify.input=pictures")
        assert figures([*SAME, "calls"]) == theirs


def test_a_grid_travels_as_it_now_stands_with_its_helper_key(cli):
    def grid(*sizes):
        points = [[f"+clips={size}", "batch_size=${clips}"] for size in sizes]
        return bench_runner.sweep(points, *QUICK, *CUSTOM, name="study")

    with inside("alice"):
        write("net.py", LINEAR)
        grid(1, 2)
        theirs = grid(2, 3)[["signature", "clips", "batch_size"]].values.tolist()
        cli("bundle", "study", "--out", "../study.zip")
    delete("alice")
    with inside("bob"):
        cli("reproduce", "study", *FROM)
        assert figures(["signature", "clips", "batch_size"]) == theirs
    assert [row[1:] for row in theirs] == [[2, 2], [3, 3]]
