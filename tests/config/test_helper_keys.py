import json
from datetime import datetime
from pathlib import Path

import pandas
import pytest
import yaml

from bench_runner.cli.main import main
from bench_runner.config.compose.composer import Composer
from bench_runner.config.helper_keys import helper_values
from bench_runner.config.planning.planner import Planner, plan_sweep
from bench_runner.core.errors import UsageError
from tests.harness import QUICK, experiment, known, write

WIDTHS = ["model=waveunet", "+width=4,8", "model.width=${width}"]
GLOBAL = "# @package _global_\n"


def signatures(*overrides):
    return [planned.signature for planned in plan_sweep(overrides).experiments]


def derived(stored, *overrides):
    return Planner(Composer(), overrides, multirun=True).derive([stored]).experiments[0].plain


def printed(capfd, *words):
    assert main(list(words)) == 0
    return capfd.readouterr().out


def test_neither_a_helper_nor_the_time_enters_a_signature():
    timed = ["+stamp=${now:%f}", "name=${stamp}", "model.label=${now:%f}"]
    assert signatures(*WIDTHS, *timed) == signatures("model=waveunet", "model.width=4,8")


def test_a_whole_sweep_has_one_time():
    first, second = plan_sweep(["seed=1,2", "name=${now:%Y %f}"]).experiments
    assert first.plain["name"] == second.plain["name"]
    assert first.plain["name"].startswith(f"{datetime.now().year} ")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+batch_sise=4"], "Did you mean batch_size"),
        (["+timng.warmup=4"], "Did you mean timing.warmup"),
        (["+a=1", "+b=${a}"], "Unknown key a"),
        (["+size.w=1", "+size.d=2", "batch_size=${size.w}"], "Unknown key size.d"),
        (["+width=1", "name=\\${width}"], "Unknown key width"),
        (["+status=1,2", "seed=${status}"], "one named status"),
        (["+t=${now:%S}", "+u=${t}", "seed=${u}"], "seed is part of the signature"),
        (["name=${now:%S}", "seed=${name}"], "seed is part of the signature"),
        (["+a=${b}", "+b=${a}", "seed=${a}"], "refers to itself"),
    ],
)
def test_refused(overrides, message):
    with pytest.raises(UsageError, match=message):
        plan_sweep(overrides)


def test_a_helper_in_a_file_may_be_meant_for_another_option():
    write("conf/config.yaml", "width: 8")
    write("conf/model/mine.yaml", "defaults: [waveunet]\nwidth: ${width}")

    def planned(*overrides):
        return Planner(Composer(config_path=Path("conf")), overrides, multirun=True).plan().experiments

    assert helper_values(planned()[0].plain) == {}
    assert [helper_values(e.plain) for e in planned("model=mine,segnet", "width=4,6")] == [
        {"width": 4},
        {"width": 6},
        {},
    ]
    with pytest.raises(UsageError, match="Unknown key width"):
        planned("model=mine", "model.width=3", "width=4")
    write("conf/config.yaml", "batch_sise: 8")
    with pytest.raises(UsageError, match="Did you mean batch_size"):
        planned()


def test_a_preset_excludes_by_a_helper_and_a_group_of_helpers_is_a_column():
    write("conf/sweep/own.yaml", "grid: {+size: [s, l], +n: [1, 2]}\nexclude: [{n: 2, size: l}]")
    write("conf/size/s.yaml", "b: 2")
    write("conf/size/l.yaml", "b: 8")
    plan = plan_sweep(["sweep=own", "seed=${n}", "batch_size=${size.b}"], config_dirs=[Path("conf")])
    points = [(helper_values(e.plain)["size"], e.plain["batch_size"], e.plain["seed"]) for e in plan.experiments]
    assert points == [("s", 2, 1), ("s", 2, 2), ("l", 8, 1)]
    assert plan.experiments[0].plain["swept"] == ["size", "n"]


def test_a_secret_stays_out_of_the_stored_helper(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "very-secret-text")
    stored = experiment(*known("Scales"), "+token=${oc.env:MY_TOKEN}", "+model.kwargs.token=${token}").plain
    again = derived(stored, "+n=3", "seed=${n}")
    assert again["seed"] == 3
    assert again["model"]["kwargs"]["token"] == "${oc.env:MY_TOKEN}"
    assert "very-secret-text" not in json.dumps([stored, again])


def test_a_derived_experiment_keeps_a_helper_only_while_it_is_true():
    stored = experiment("model=waveunet", "+width=4", "model.width=${width}", "+n=a", "name=${n}${width}").plain
    assert helper_values(derived(stored, "batch_size=2", "name=other")) == {"width": 4}
    assert helper_values(derived(stored, "model.width=16")) == {}
    assert helper_values(derived(stored, "model=segnet")) == {}
    wider = derived(stored, "width=16", "model.width=${width}")
    assert (wider["model"]["width"], helper_values(wider)) == (16, {"width": 16})
    with pytest.raises(UsageError, match=r"gave .*model\.width"):
        derived(stored, "width=16")


def test_a_swept_helper_is_a_column_everywhere(cli):
    store = "hydra.sweep.dir=there"
    words = [*QUICK, *known("Scales"), "suite=inference", "+clips=2,3", "batch_size=${clips}", "name=study"]
    assert "clips" in cli("-m", *words, store).out
    cli("reproduce", "study", store)
    rows = pandas.read_parquet("there/results.parquet")
    assert rows["clips"].tolist() == rows.batch_size.tolist() == [2, 3, 2, 3]
    shown = cli("show", "--where", "clips>2", "--columns", "clips,batch_size", "--format", "csv", store).out
    assert shown.split() == ["clips,batch_size", "3,3"]
    assert "clips" in cli("resume", store).out
    cli("reproduce", "study", "--from", "there/results.parquet", "--trust")
    assert pandas.read_parquet("outputs/results.parquet")["clips"].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("line", "folder"),
    [
        ("hydra.run.dir=a", "a"),
        ("-m hydra.run.dir=a", "a"),
        ("hydra.run.dir=a hydra.sweep.dir=b", "a"),
        ("-m hydra.run.dir=a hydra.sweep.dir=b", "b"),
        ("hydra.run.dir=a hydra.sweep.dir=b hydra.mode=MULTIRUN", "b"),
        ("+experiment=x", "one/x"),
        ("-m +experiment=x", f"many/{datetime.now().year}"),
        ("+experiment=x output_dir=c", "c"),
        ("-m +experiment=x hydra.run.dir=007", "007"),
    ],
)
def test_hydras_folders_name_the_store(line, folder):
    folders = "hydra:\n  run: {dir: 'one/${study}'}\n  sweep: {dir: 'many/${now:%Y}'}"
    write("conf/experiment/x.yaml", f"{GLOBAL}study: x\n{folders}")
    assert main(["-cd", "conf", *line.split(), "dry_run=true"]) == 0
    assert [str(path.parent) for path in Path().rglob("xps")] == [folder]


def test_a_config_path_may_hold_the_main_config_and_keeps_the_shipped_baseline(capfd):
    write("conf/config.yaml", "defaults: [override model: waveunet]\nbatch_size: 3\noptimize: {mode: jit}")
    (planned,) = Planner(Composer(config_path=Path("conf")), [], multirun=False).plan().experiments
    assert planned.signature == experiment("model=waveunet", "batch_size=3", "optimize=jit").signature
    assert planned.plain["baseline"]["resolved"]["optimize"]["mode"] == "eager"
    assert "waveunet" in printed(capfd, "-cp", "conf", "--info", "defaults")


def test_a_baseline_may_extend_a_file_of_another_group():
    write("conf/library/half.yaml", "weights: bf16")
    write("conf/precision/mine.yaml", "defaults: [/library/half@_here_]")
    plan = plan_sweep(["baseline.precision=mine"], config_dirs=[Path("conf")])
    assert plan.config.baseline.resolved.precision.weights == "bf16"


def test_cfg_job_prints_what_is_set_and_can_be_used_as_a_config(capfd):
    words = ["model=waveunet", "+width=4", "model.width=${width}", "verify.tolerance=0.5", "profile=false"]
    text = printed(capfd, *words, "--cfg", "job")
    config = yaml.safe_load(text)
    assert (config.pop("width"), config["model"]["width"], config["verify"]) == (4, 4, {"tolerance": 0.5})
    assert config["profile"] is False and "save_artifact" not in config
    assert "null" not in text and len(text.splitlines()) < 50
    write("conf/config.yaml", yaml.safe_dump(config))
    assert printed(capfd, "-cp", "conf", "--cfg", "job").splitlines()[0] == text.splitlines()[0]
    assert yaml.safe_load(printed(capfd, "--cfg", "job", "-p", "verify.enabled")) is True


def test_cfg_hydra_and_hydra_help(capfd):
    write("conf/experiment/x.yaml", GLOBAL + "hydra: {sweeper: {params: {seed: '1,2'}}}")
    words = ["-cd", "conf", "+experiment=x", "hydra.sweep.dir=there"]
    hydra = yaml.safe_load(printed(capfd, *words, "--cfg", "hydra"))["hydra"]
    assert (hydra["mode"], hydra["sweeper"]["params"]) == ("MULTIRUN", {"seed": [1, 2]})
    assert hydra["sweep"]["dir"] == str(Path("there").absolute())
    assert hydra["runtime"]["choices"]["experiment"] == "x"
    assert ["experiment", "x"] in map(str.split, printed(capfd, "-cd", "conf", "--hydra-help").splitlines())
    assert not Path("there").exists()
