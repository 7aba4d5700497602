"""A package that is really installed, and commands that run as processes of their own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas
import pytest

from bench_runner.config.experiment import Experiment
from bench_runner.run.job import run_job
from bench_runner.store.rows import sweep_rows
from bench_runner.store.sweep import Sweep
from bench_runner.store.task import tasks_of
from tests.harness import COMPARED, QUICK, ROOT, experiment, known, write

pytestmark = pytest.mark.xdist_group("outside_package")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    only_itself = ["--no-deps", "--no-index", "--no-build-isolation", "--target", folder]
    subprocess.check_call(
        [sys.executable, "-m", "pip", "install", "-q", *only_itself, Path(__file__).parent / "outside"]
    )
    return folder


def environment_with(site):
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (site, ROOT, ROOT / "tests")))}


def command(site, *words, code=0, folder=None):
    words = [sys.executable, "-m", "bench_runner", *map(str, words)]
    done = subprocess.run(words, env=environment_with(site), cwd=folder, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def swept(site, tmp_path_factory):
    """A sweep with no plug-in, and then one with the outside mode and benchmark. Its folder, and what it printed."""
    folder = tmp_path_factory.mktemp("swept")
    command(site, *QUICK, *known("Scales"), "suite=inference", folder=folder)
    assert not (folder / "specs-were-imported").exists()
    words = ["-m", *COMPARED, "model=waiting", "batch_size=3", "suite=serve", "optimize=default,hurried", "name=own"]
    return folder, command(site, *words, folder=folder)


def test_its_mode_and_benchmark_sweep_pair_verify_and_reach_parquet(swept):
    folder, printed = swept
    earlier, plain, hurried = pandas.read_parquet(folder / "outputs/results.parquet").itertuples()
    assert (hurried.benchmark, hurried.optimize, hurried.status) == ("serve", "hurried", "ok")
    assert (plain.time_s, hurried.time_s, hurried.speedup) == pytest.approx((0.02, 0.005, 4), rel=1e-3)
    assert (hurried.paired, hurried.verdict, hurried.verification) == (True, "faster", "passed")
    assert (plain.reply_bytes, hurried.reply_bytes, hurried.hurried_by) == (48, 48, 4)
    assert pandas.isna([earlier.reply_bytes, plain.hurried_by]).all()
    assert json.loads(hurried.libraries)["outside"] == "1.2"
    assert "reply_bytes" in printed and "48 B" in printed
    assert "Use precision=fp32 optimize=hurried optimize.factor=4.0" in printed and "model.seconds /= 4.0" in printed


def test_its_results_open_whole_once_it_is_uninstalled(swept, cli):
    shutil.copytree(swept[0] / "outputs", "outputs")
    written = pandas.read_parquet("outputs/results.parquet")
    Path("outputs/results.parquet").unlink()
    cli("collect")
    pandas.testing.assert_frame_equal(pandas.read_parquet("outputs/results.parquet"), written)
    assert "Use precision=fp32 optimize=hurried" in cli("show", "own").out
    rows = json.loads(
        cli("show", "--all", "--where", "reply_bytes>40B", "--sort", "hurried_by", "--format", "json").out
    )
    assert [(row["reply_bytes"], row["hurried_by"]) for row in rows] == [(48, 4), (48, None)]
    assert "\nreply_bytes,48," in cli("show", "own", "--format", "metrics").out
    assert "the same" in cli("compare", "outputs/results.parquet", "own").out
    cli("report", "own")
    page = Path("report.html").read_text()
    assert '{"heading":"reply_bytes","isNumber":true}' in page and '"48 B"' in page and "optimize=hurried" in page
    for reference in ("own", written.signature[2]):
        assert "model.source=waiting does not exist" in cli("reproduce", reference, code=2).err


@pytest.mark.slow
def test_its_signature_reproduces_and_a_wrong_mode_is_a_mismatch(site, swept):
    shutil.copytree(swept[0] / "outputs", "outputs")
    stored = pandas.read_parquet("outputs/results.parquet").signature[2]
    command(site, "reproduce", stored, "-m", "optimize.offset=0,0.5", "baseline.enabled=false")
    same, wrong = pandas.read_parquet("outputs/results.parquet")[3:].itertuples()
    command(site, "reproduce", stored, "precision=amp_bf16")
    assert "Nothing was computed in bf16" in pandas.read_parquet("outputs/results.parquet").error.iloc[-1]
    assert (same.signature, same.status, wrong.status) == (stored, "ok", "mismatch") and wrong.signature != stored


@pytest.mark.slow
def test_its_own_fields_say_what_is_hashed(site):
    printed = command(site, "-m", "model=waiting", "model.config=a,b", "model.remark=1e3,x=y", "--cfg", "job")
    signatures = [line for line in printed.splitlines() if line.startswith("# signature")]
    assert len(signatures) == 4 and len(set(signatures)) == 2 and "remark: 1e3" in printed
    assert "Did you mean model.width?" in command(site, "model=waiting", "model.widht=3", code=2)
    assert "suite.serve.is_sloppy=maybe is not valid" in command(
        site, "suite=serve", "suite.serve.is_sloppy=maybe", code=2
    )
    assert "optimize/hurried" in command(site, "optimize=hurried", "--info", "defaults")


@pytest.mark.slow
def test_its_data_set_and_launcher_and_a_figure_that_fits_no_column(site):
    words = ["model=waiting", "suite=[loader,train,serve]", "suite.serve.is_sloppy=true", "optimize=hurried"]
    printed = command(site, *QUICK, *words, "data=ramp", "data.length=7", "data.workers=0", "launcher=forked")
    train, loader, serve = pandas.read_parquet("outputs/results.parquet").itertuples()
    assert (train.status, train.error) == ("unsupported", "optimize=hurried is for inference only.")
    assert (loader.status, loader.data, loader.data_items) == ("ok", "ramp", 7) and "[3/3]" in printed
    assert serve.status == "ok" and pandas.isna([serve.reply_bytes, serve.loss]).all()
    assert all(text in serve.warnings for text in ("'many', which is no int", "undeclared was 1", "loss held NaN"))
    assert "runs only sweeps" in command(site, "tune", *QUICK, "launcher=forked", code=2)


@pytest.mark.parametrize(
    ("name", "cause"), [("no_import", "No module named 'a_package_that_is_gone'"), ("no_spec", "subclass of ModeSpec")]
)
@pytest.mark.slow
def test_a_broken_spec_is_named_before_anything_runs(site, name, cause):
    printed = command(site, f"optimize={name}", code=2)
    assert f"{name} in bench_runner.modes, of the package outside 1.2" in printed and cause in printed


@pytest.mark.slow
def test_a_broken_implementation_costs_only_its_own_rows(site):
    command(site, "-m", *QUICK, *known("Scales"), "suite=inference", "optimize=no_code,jit", code=1)
    broken, traced = pandas.read_parquet("outputs/results.parquet").itertuples()
    assert (broken.status, broken.cause, traced.status, traced.compile_s > 0) == ("error", "plugin", "ok", True)
    assert broken.error.startswith("A plug-in is broken: no_code in bench_runner.modes, of the package outside 1.2")


@pytest.mark.slow
def test_a_name_that_two_packages_use_is_refused(site):
    write("other/other-2.0.dist-info/METADATA", "Name: other\nVersion: 2.0\n")
    write("other/other-2.0.dist-info/entry_points.txt", "[bench_runner.modes]\nhurried = other:Spec\n")
    both = f"{site}{os.pathsep}{Path('other').absolute()}"
    assert "other and outside both add optimize.mode=hurried" in command(both, "optimize=hurried", code=2)
    assert "serve" in command(both, "suite=serve", "dry_run=true")


def test_a_job_that_lacks_a_plug_in_loses_only_its_rows(store):
    here = experiment(*QUICK, *known("Scales"), "suite=inference")
    elsewhere = Experiment("0" * 12, here.plain | {"optimize": here.plain["optimize"] | {"mode": "hurried"}})
    sweep = Sweep.create(store.sweeps_dir, [elsewhere, here], None, "test")
    with sweep.claimed():
        assert run_job(store, sweep.id, tasks_of(sweep.experiments))
    lacking, measured = sweep_rows(store, sweep)
    assert (lacking["status"], measured["status"]) == ("error", "ok")
    assert "optimize.mode=hurried does not exist" in lacking["error"]


@pytest.mark.slow
def test_doctor_tries_each_plug_in(site):
    code = "from bench_runner.cli.checkup import _plugins, WorkerPool\n"
    code += "with WorkerPool() as pool: print(*(f'{one.text}: {one.fix}' for one in _plugins(pool)), sep='\\n')"
    lines = subprocess.check_output([sys.executable, "-c", code], env=environment_with(site), text=True).splitlines()
    fixes = {line.partition(",")[0]: line.partition(": ")[2] for line in lines}
    working = ["model=waiting", "optimize=hurried", "suite=serve", "data=ramp", "launcher=forked"]
    assert [name for name, fix in fixes.items() if fix == "None"] == working
    assert "bench-runner has one of that name" in fixes["optimize=jit"]
    assert all("a_package_that_is_gone" in fixes[f"optimize={name}"] for name in ("no_code", "no_import"))
