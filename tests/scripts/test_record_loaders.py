"""A script's own DataLoader as the data of its modules."""

import shutil
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy
import pytest
import torch

import bench_runner
from bench_runner.config.compose.composer import Composer
from bench_runner.data.items import Wanted
from bench_runner.data.loader import Loader
from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.recording import planning
from bench_runner.scripts.recording.inside import loaders
from bench_runner.scripts.recording.record import record_script
from bench_runner.scripts.running import ScriptError
from bench_runner.store.store import Store
from tests.harness import QUICK

pytestmark = pytest.mark.xdist_group("recorded loaders")


def recorded(folder, shift="0"):
    shutil.copy(Path(__file__).with_name("loaders_script.py"), folder / "script.py")
    numpy.save(folder / "values.npy", numpy.arange(2**18, dtype=numpy.float32).reshape(-1, 4))
    command = ScriptCommand((sys.executable, "script.py", shift), folder)
    return record_script(command, Store(folder / "outputs"), None, Listener(), records_loaders=True)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("loaders"))


@pytest.fixture
def only(recording, monkeypatch):
    """Lets the script seem to have only these modules."""

    def choose(*names):
        chosen = replace(recording, modules=[module for module in recording.modules if module.name in names])
        monkeypatch.setattr(planning, "record_script", lambda *arguments, **options: chosen)

    return choose


def configs(*typed):
    planner = planning.ScriptPlanner(Composer(), typed, multirun=True)
    plan = planner.record_and_plan(ScriptCommand((sys.executable,), Path.cwd()), None, Listener())
    return [experiment.config for experiment in plan.experiments]


def batches(config, count):
    wanted = Wanted(shape=(4,), batch_size=config.batch_size, is_training=True, seed=0)
    return [batch.content for batch in islice(Loader(config, wanted, is_for_gpu=False).epoch(0), count)]


def test_the_scripts_loader_and_optimizer_are_the_defaults(only):
    only("Plain")
    train, pipeline = configs("suite=train,pipeline")
    assert (train.data.source, train.suite["train"].momentum, pipeline.suite["pipeline"].momentum) == (
        "synthetic",
        0.5,
        0.5,
    )
    data = pipeline.data
    assert (pipeline.batch_size, data.workers, data.prefetch_factor, data.shuffle, data.drop_last) == (
        4,
        1,
        3,
        True,
        True,
    )
    assert [
        (list(config.suite), config.data.source, config.data.workers) for config in configs("data.workers=0,2")
    ] == [
        (["pipeline"], "script", 0),
        (["pipeline"], "script", 2),
    ]


def test_a_loss_curve_takes_the_loader_where_there_is_one(only):
    only("Plain", "Loaderless")
    sources = {config.model.label: config.data.source for config in configs("verify.steps=20")}
    assert sources == {"Plain": "script", "Loaderless": "synthetic"}


def test_a_batch_starts_with_the_modules_inputs_as_the_script_gives_them(only):
    only("Plain")
    [config] = configs("suite=pipeline", "data.workers=0")
    [(x, weights, labels)] = batches(config, 1)
    assert torch.equal(x, labels[:, None].expand(4, 4).float()) and weights.shape == (4, 3)


def test_a_stream_keeps_its_collate_function_and_its_workers_set_up(only):
    only("Streamed")
    [config] = configs("suite=pipeline")
    [(x,)] = batches(config, 1)
    assert x.dtype == torch.float32 and x[:, 0].tolist() == [100, 101, 102, 103]


def test_a_mapped_array_stays_in_its_file(only):
    only("Mapped")
    [config] = configs("suite=loader")
    [(x,)] = batches(config, 1)
    assert x.flatten().tolist() == list(range(4, 20))
    assert max(file.stat().st_size for file in Path(config.data.recording).parent.glob("*.dataset")) < 2**16


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Loaderless", "no batch from a DataLoader"),
        ("Scaled", "suite=loader"),
        ("Weighted", "WeightedRandomSampler"),
        ("Locked", "cannot be pickled"),
        ("Downloaded", "downloaded.txt"),
        ("Caching", "cache.txt"),
    ],
)
def test_a_loader_that_cannot_be_repeated_is_refused_and_typed_data_runs(only, name, cause):
    only(name)
    with pytest.raises(ScriptError, match=f"(?s){cause}.*data=custom"):
        configs("suite=pipeline")
    assert configs("suite=pipeline", "data=synthetic")[0].data.source == "synthetic"


def test_a_module_without_a_loader_leaves_the_others_and_changed_batches_can_be_loaded_alone(only):
    only("Loaderless", "Scaled")
    [config] = configs("suite=loader")
    assert (config.model.label, config.batch_size) == ("Scaled", 6)


@pytest.mark.quick
def test_too_much_data_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(loaders, "_MOST_BYTES", 2**12)
    sizes = [torch.zeros(2**9), torch.zeros(2**11), numpy.zeros(2**11), list(range(2**13))]
    assert [bool(loaders._save_parts((data,), tmp_path / "data")) for data in sizes] == [False, True, True, True]


def test_the_pipeline_runs_on_two_ranks_and_reproduces_in_a_moved_store(only, recording, tmp_path):
    only("Plain")
    typed = ["suite=pipeline", "world_size=2", "data.workers=0", "suite.pipeline.accumulate=2", *QUICK]
    frame = bench_runner.sweep(*typed, script=[sys.executable, "-c", "1"], output_dir="first", progress=False)
    [row] = frame.itertuples()
    assert (row.status, row.data, row.data_items, row.epoch_steps) == ("ok", "script", 12, 3)

    modules = Path(recording.modules[0].overrides[1].partition("=")[2].strip("'\"")).parent
    shutil.copytree(modules, "first/modules", dirs_exist_ok=True)
    hidden = modules.rename(modules.with_name("hidden"))
    try:
        again = bench_runner.reproduce(row.signature, "dry_run=true", output_dir="first", progress=False)
    finally:
        hidden.rename(modules)
    assert list(again.signature) == [row.signature]


@pytest.mark.slow
def test_only_other_data_gives_a_loader_another_signature(recording, tmp_path):
    def names(recording):
        return {module.name: Path(module.loader.file).name for module in recording.modules if module.loader.file}

    first = names(recording)
    assert {name for name, file in names(recorded(tmp_path, shift="1")).items() if file != first[name]} == {"Plain"}
