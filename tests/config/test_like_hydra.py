"""Each kind of example in Hydra's tutorials and patterns gives Hydra's list of configs, or is refused by name."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench_runner.cli.composing import composer_of
from bench_runner.cli.main import main
from bench_runner.cli.parsers import parse
from bench_runner.config.compose.composer import Composer, shipped_conf
from bench_runner.config.compose.group_choices import GroupChoices
from bench_runner.config.keys import is_users_key
from bench_runner.config.planning.planner import Planner
from bench_runner.config.planning.resolver import Resolver
from tests.harness import write

GLOBAL = "# @package _global_\n"
FILES = {
    "model/slim.yaml": "defaults: [waveunet]\nwidth: 6",
    "model/slim_first.yaml": "defaults: [_self_, waveunet]\nwidth: 6",
    "model/borrowed.yaml": "defaults: [/library/separator@_here_]\ndepth: 3",
    "model/scaled.yaml": "defaults: [waveunet]\nwidth: ${size.width}\ndepth: ${size.depth}",
    "model/square.yaml": "defaults: [waveunet]\ndepth: 3\nwidth: ${.depth}",
    "model/nested.yaml": "defaults: [waveunet, shape: flat, _self_]",
    "model/shape/flat.yaml": "# @package model\ndepth: 2",
    "model/shape/deep.yaml": "# @package model\ndepth: 5",
    "library/separator.yaml": "source: waveunet\nwidth: 10\ndepth: 2",
    "options/fast.yaml": "lr: 0.5\noptimizer: adamw",
    "size/small.yaml": "width: 4\ndepth: 2\nnote: unused",
    "size/large.yaml": "width: 12\ndepth: 3",
    "timing/quick.yaml": "warmup: 1\niterations: 2",
    "pairing/waveunet_bf16.yaml": GLOBAL + "batch_size: 7",
    "experiment/half.yaml": GLOBAL + "defaults: [override /precision: bf16]\nbatch_size: 4",
    "experiment/audio.yaml": GLOBAL + "defaults: [override /model: slim, override /suite: train]\nmodel: {depth: 2}",
    "experiment/widths.yaml": GLOBAL
    + "defaults: [override /model: waveunet]\nwidth: 4\nmodel: {width: '${width}', depth: '${depth}'}\n"
    + "hydra: {mode: MULTIRUN, sweeper: {params: {width: '4,8', +depth: '2,3'}}}",
    "experiment/grid.yaml": GLOBAL + "hydra: {sweeper: {params: {precision: 'fp32,bf16', seed: 'range(2)'}}}",
    "experiment/listed.yaml": GLOBAL + "batches: 2,4\nhydra: {sweeper: {params: {batch_size: '${batches}'}}}",
    "experiment/dated.yaml": GLOBAL
    + "study: dated\nhydra:\n  run: {dir: 'one/${study}'}\n"
    + "  sweep: {dir: 'many/${hydra.job.name}/${now:%Y}', subdir: '${hydra.job.num}'}",
    "experiment/logged.yaml": GLOBAL + "defaults: [override /hydra/job_logging: disabled]",
    "experiment/called.yaml": GLOBAL + "hydra: {callbacks: {own: {_target_: a.b}}}",
    "experiment/optuna.yaml": GLOBAL + "defaults: [override /hydra/sweeper: optuna]",
    "seeds.yaml": "seed: 11",
    "plain.yaml": "batch_size: 3\ntiming: {warmup: 2}",
    "self_last.yaml": "defaults: [model: slim, precision: fp32, _self_]\nmodel: {width: 9}",
    "self_first.yaml": "defaults: [_self_, model: slim]\nmodel: {width: 9}",
    "included.yaml": "defaults: [config, seeds, _self_]",
    "changed.yaml": "defaults: [config, _self_, override precision: fp16]",
    "mandatory.yaml": "defaults: [model: scaled, size: '???', _self_]",
    "removable.yaml": "defaults: [config, timing: quick, _self_]",
    "special.yaml": "defaults:\n- config\n- _self_\n- optional pairing: ${model}_${precision}",
    "inline.yaml": "model: {source: waveunet, width: 5, depth: 2}\nsuite: {inference: {}}",
    "unset.yaml": "defaults: [config, _self_]\nwidth: ???\nmodel:\n  num_classes: ${width}",
    "searching.yaml": "hydra: {searchpath: ['file://elsewhere']}",
    "misplaced.yaml": "model: waveunet",
    "structured.yaml": "defaults: [base_schema, _self_]",
}

SAME = {
    "a config file": "-cn plain",
    "an override": "-cn plain batch_size=5 timing.warmup=0",
    "adding a key": "+suite.train.lr=0.5",
    "adding or overriding": "++batch_size=2 ++suite.train.lr=0.25",
    "removing a key": "~suite.train",
    "a dictionary as a value": "'timing={warmup:3,iterations:4}'",
    "a quoted value": "\"name='a, b'\"",
    "interpolating a value": "seed=3 batch_size=${seed}",
    "interpolating in text": "seed=3 name=run-${seed}",
    "a relative interpolation": "model=square",
    "a nested interpolation": "-m '+sizes={s:2,l:6}' +which=s,l \"batch_size='${sizes.${which}}'\"",
    "a variable": "\"batch_size='${oc.decode:${oc.env:NOT_SET_ANYWHERE,4}}'\"",
    "a default for a missing key": "+b=6 batch_size=${oc.select:b,2} seed=${oc.select:absent,5}",
    "the time": "name=run-${now:%Y}",
    "the runtime": "name=${hydra:runtime.choices.precision} precision=bf16",
    "filling in a missing value": "-cn unset width=7",
    "a group": "model=waveunet model.width=8",
    "adding a group": "+timing=quick",
    "removing a group": "-cn removable ~timing",
    "_self_ last": "-cn self_last precision=bf16",
    "_self_ first": "-cn self_first",
    "_self_ first in an option": "model=slim_first",
    "a config outside any group": "-cn included",
    "overriding a default": "-cn changed",
    "a mandatory group": "-m -cn mandatory size=small,large",
    "no groups": "-cn inline",
    "a multirun": "-m precision=fp32,bf16 batch_size=2,1",
    "hydra.mode": "hydra.mode=MULTIRUN seed=1,2",
    "the sweeper's params": "-m +experiment=grid",
    "overriding the sweeper's params": "-m +experiment=grid precision=fp16",
    "interpolating the sweeper's params": "-m +experiment=listed",
    "range": "-m 'batch_size=range(1,6,2)'",
    "glob": "-m 'precision=glob(amp*,exclude=*fp16)'",
    "sort, choice and casts": "-m 'seed=sort(choice(3,1))' 'batch_size=int(2.0)'",
    "a helper key": "-m model=waveunet +width=4,8 model.width=${width}",
    "helper keys in a file": "+experiment=widths",
    "a group of helper keys": "model=scaled +size=small size.depth=4",
    "extending a config": "model=slim",
    "extending one of another group": "model=borrowed",
    "an experiment": "+experiment=audio batch_size=2",
    "sweeping experiments": "-m +experiment=half,audio",
    "several options of a group": "'suite=[train,inference]'",
    "a nested group": "-m model=nested model/shape=flat,deep",
    "a package": "+options@suite.train=fast",
    "specializing": "-m -cn special model=waveunet precision=fp32,bf16",
    "output folders": "+experiment=dated hydra.job.chdir=false",
    "the basic launcher": "-m hydra/launcher=basic seed=1,2",
}

REFUSED = {
    "+db.driver=mysql": "db.driver",
    "-m +trial=1,2": "trial",
    "-cn unset": "width",
    "-cn mandatory": "size",
    "-cn absent": "absent.yaml",
    "-cn misplaced": "override /model: waveunet",
    "-cn structured": "base_schema",
    "-cn searching": "hydra.searchpath",
    "~model": "model",
    "~batch_size": "batch_size",
    "hydra.job.chdir=true": "hydra.job.chdir",
    "hydra.job.name=mine": "hydra.job.name",
    "hydra.verbose=true": "hydra.verbose",
    "hydra.output_subdir=kept": "hydra.output_subdir",
    "hydra.mode=SOMETIMES": "hydra.mode",
    "+hydra.job.env_set.A=1": "hydra.job.env_set",
    "hydra/job_logging=disabled": "hydra/job_logging",
    "+experiment=logged": "hydra/job_logging",
    "+experiment=called": "hydra.callbacks",
    "+experiment=optuna": "hydra/sweeper",
    "hydra/sweeper=optuna": "hydra/sweeper",
    "hydra/launcher=joblib": "hydra/launcher=joblib",
    "-m 'seed=interval(0,1)'": "interval",
    "seed=${hydra:job.num}": "hydra.job.num",
    "seed=${mul:2,3}": "mul",
    "seed=${now:%S}": "now",
}


@pytest.fixture(scope="module")
def conf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conf")
    for name, text in FILES.items():
        write(folder / name, text)
    return folder


@pytest.fixture(scope="module")
def jobs_in_hydra(conf, tmp_path_factory):
    """Hydra has one folder, with the shipped files and the examples'."""
    folder = tmp_path_factory.mktemp("hydra")
    for source in (shipped_conf(), conf):
        shutil.copytree(source, folder / "conf", dirs_exist_ok=True)
    lines = {name: ["-cp", str(folder / "conf"), *shlex.split(line)] for name, line in SAME.items()}
    write(folder / "lines.json", json.dumps(lines))
    app = Path(__file__).with_name("hydra_app.py")
    subprocess.run([sys.executable, app, "lines.json", "jobs.json"], cwd=folder, check=True)
    return json.loads((folder / "jobs.json").read_text())


def as_experiment(job):
    """Plans a config that Hydra has composed, with the shipped defaults for the sections that it lacks."""
    composer = Composer()
    defaults = composer.compose(()).config
    plain = {name: value for name, value in (defaults | job).items() if not is_users_key(name)}
    plain["timing"] = defaults["timing"] | plain["timing"]
    return Resolver(composer, GroupChoices(composer), warn=list).resolve(plain, has_batch_size=True, typed_keys=())


def comparable(experiment):
    return experiment.signature, experiment.plain["timing"], experiment.plain["name"]


@pytest.mark.parametrize("name", SAME)
def test_the_same_configs_in_the_same_order(conf, jobs_in_hydra, name):
    _, arguments = parse(["--config-path", str(conf), *shlex.split(SAME[name])])
    ours = Planner(composer_of(arguments), arguments.overrides, arguments.multirun).plan().experiments
    theirs = [as_experiment(job) for job in jobs_in_hydra[name]]
    assert list(map(comparable, ours)) == list(map(comparable, theirs))


@pytest.mark.quick
@pytest.mark.parametrize("line", REFUSED)
def test_refused_by_name(conf, capfd, line):
    assert main(["--config-path", str(conf), *shlex.split(line), "--cfg", "job"]) == 2
    assert REFUSED[line] in capfd.readouterr().err
