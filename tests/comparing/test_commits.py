"""The gate, bisection and history, on real git repositories."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pandas
import pytest

import bench_runner
from bench_runner.comparing.commits import Repository
from bench_runner.comparing.compare import LiveComparison
from bench_runner.comparing.origin import Origin
from bench_runner.comparing.sides import CompareOptions, Side
from bench_runner.config.compose.composer import Composer
from bench_runner.config.planning.planner import plan_sweep
from bench_runner.core.errors import UsageError
from bench_runner.devices.spec import CUDA
from bench_runner.run.workers.imported_code import imported_code
from tests.harness import ROOT, write
from tests.repository import OWN, commit, edit, fingerprint, git

GATE = ["--live", "--fail-above", "5%", "--require-verdict"]
HASTY = ["timing.processes=1", "name=gate"]


@pytest.fixture(autouse=True)
def project(store, monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")


def test_a_gate_on_commits_leaves_the_repository_alone_and_is_stored(cli):
    edit()
    base = commit("The <b>first</b> | @someone")
    signature = bench_runner.sweep(*OWN, "model.target=net.py:Net", *HASTY, progress=False).signature[0]
    edit(seconds=0.0044)
    head = commit()
    edit(seconds=0.001)
    git("add", "net.py")
    edit(seconds=0.002)
    before = fingerprint()

    out = cli("compare", "gate", *GATE, "--a-ref", "main~1", "--b-ref", "HEAD", "--format", "markdown", code=1).out
    assert out.startswith("### The gate failed: 1 regression") and "| 1.100 |" in out
    assert "A imported `net.py`" in out and f"at {base[:7]} (`main~1`)" in out
    (line,) = json.loads(cli("compare", "gate", *GATE, "--a-ref", "HEAD", "--format", "json").out)
    assert (line["ratio"], line["gate"], line["git_dirty_b"]) == (pytest.approx(2 / 4.4, 1e-3), "passed", True)
    undecided = cli("compare", "gate", *GATE, "--a-ref", base, "--b-ref", base, "timing.processes=1", code=3).out
    assert "could not decide" in undecided and fingerprint() == before

    stored = pandas.read_parquet("outputs/comparisons.parquet")
    assert list(stored.gate) == ["failed", "passed", "undecided"] and list(stored.pairs) == [4, 4, 1]
    assert list(stored.git_commit_a) == [base, head, base] and len(pandas.read_parquet("outputs/results.parquet")) == 1
    Path("outputs/comparisons.parquet").unlink()
    cli("collect")
    assert pandas.read_parquet("outputs/comparisons.parquet").equals(stored)

    history = bench_runner.history(signature)
    assert list(history.git_commit) == [base] * 4 + [head] * 3 and history.run_id.count() == 1
    assert re.search(rf"{head[:7]} +A change +2 +4.40 ms .* 1.100 .* {base[:7]}", cli("history", "gate").out)
    assert r"\<b\>first\</b\> \| @<!-- -->" in cli("history", "gate", "--format", "markdown").out
    shared = cli("history", signature, "--from", "outputs/results.parquet", "--format", "json", "output_dir=none").out
    assert shared.count('"comparison_id": "') == 6
    assert "names no commit" in cli("compare", "gate", "--live", "--a-ref=--all", code=2).err
    assert "Add --live" in cli("compare", "gate", "gate", "--a-ref", "main", code=2).err


def test_code_from_an_install_is_refused_until_the_commit_comes_first(cli):
    write("src/lib/__init__.py", "")
    edit("src/lib")
    commit()
    write(
        "build.py",
        f"import sys\nsys.path.append({str(Path('src').absolute())!r})  # as a .pth does\nfrom lib.net import Net",
    )
    edit("src/lib", seconds=0.008)
    commit()
    cli("-m", *OWN, "model.target=build.py:Net", *HASTY)
    command = ["compare", "gate", *GATE, "--a-ref", "HEAD~1", "--carry", "build.py"]
    assert "add --carry build.py" in cli(*command[:-2], code=3).out
    assert re.search(r"imported lib from .*project/src/lib/.* --import-from src$", cli(*command, code=2).err)
    all_carried = [f"--carry=src/lib/{name}.py" for name in ("net", "__init__")]
    assert "imported no code from there" in cli(*command, "--import-from", "src", *all_carried, code=2).err
    (line,) = json.loads(cli(*command, "--import-from", "src", "--format", "json", code=1).out)
    assert line["ratio"] == pytest.approx(2, abs=5e-4)
    assert set(line["imported_a"].values()) >= {"build.py", "src/lib/net.py"}


@pytest.mark.quick
def test_what_a_compiler_wrote_is_no_code_of_the_users(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(Path("cache").absolute()))
    for name, file in (("kernel", "cache/ab/kernel.main.so"), ("cached", "cached/net.py")):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__file__=str(Path(file).absolute())))
    assert {module["module"] for module in imported_code(None)} & {"kernel", "cached"} == {"cached"}


def test_a_mode_that_starts_slowly_gets_a_longer_budget_unless_one_is_typed(store):
    edit()
    plan = plan_sweep([*OWN, "model.target=net.py:Net", "optimize=default,compile"])
    store.save_experiments(plan.experiments)
    sides = [Side(experiment.signature) for experiment in plan.experiments]
    for typed, expected in (([], [20, 80]), (["timing.budget_s=7"], [7, 7])):
        rows = LiveComparison.plan(store, sides, CompareOptions(typed), Composer()).rows
        assert [row["config"]["timing"]["budget_s"] for row in rows] == expected


def test_a_plan_comes_through_json_as_it_was(store):
    edit()
    commit()
    sweep = plan_sweep([*OWN, "model.target=net.py:Net"])
    store.save_experiments(sweep.experiments)
    signature = sweep.experiments[0].signature
    sides = [Side(signature, ref="HEAD"), Side(signature, python=sys.executable)]
    plan = LiveComparison.plan(store, sides, CompareOptions(import_from=["."], carried=["net.py"]), Composer())
    plan = replace(plan, granted=CUDA)
    assert LiveComparison.from_json(json.loads(json.dumps(plan.as_json()))) == plan
    with pytest.raises(UsageError, match=r"launcher\.wait=false"):
        bench_runner.compare(signature, None, "launcher=slurm", "launcher.wait=false", live=True, output_dir=store.root)


@pytest.mark.quick
def test_an_installed_copy_of_a_package_of_the_checkout_is_noticed():
    import yaml

    installed = Path(yaml.__file__).parent
    write("other/yaml/__init__.py", "")
    origin = Origin(Path.cwd())
    assert origin.check("A", Path.cwd(), imported_code(Path.cwd()), has_own_files=False) == []
    for file in installed.glob("*.py"):
        write(f"src/yaml/{file.name}", "")
    with pytest.raises(UsageError, match=r"imported yaml.* --import-from src"):
        origin.check("A", Path.cwd(), imported_code(Path.cwd()), has_own_files=False)


def test_a_commit_is_unpacked_whole_with_links_to_what_git_lacks(tmp_path_factory):
    write("../library/core.py", "old")
    commit(cwd="../library")
    write(".gitattributes", "kept.py export-ignore\n")
    write("deep/kept.py", "kept")
    commit()
    git("submodule", "add", "../library", "vendor")
    first = commit()
    write("vendor/core.py", "new")
    commit(cwd="vendor")
    write("kernel.cu", "")
    commit()
    git("sparse-checkout", "set", "--no-cone", "/vendor")
    for name in ("weights.local", "data/a.wav", "draft.py", "../beside.txt"):
        write(name, name)
    before = fingerprint()
    repository = Repository(Path.cwd())

    copy = repository.unpack(first, tmp_path_factory.mktemp("copy"))
    texts = [(copy / name).read_text() for name in ("vendor/core.py", "deep/kept.py", "weights.local", "data/a.wav")]
    assert texts == ["old", "kept", "weights.local", "data/a.wav"] and (copy / "../beside.txt").exists()
    assert not (copy / "draft.py").exists() and fingerprint() == before
    (copy / "fast.so").symlink_to(Path("weights.local").absolute())
    with pytest.raises(UsageError, match="built from other sources"):
        built = {"module": "fast", "file": f"{copy}/fast.so", "twin_root": None}
        Origin(Path.cwd(), first).check("A", copy, [built], has_own_files=True)


def test_bisect_skips_what_does_not_run_and_looks_into_merged_branches(cli):
    edit()
    good = commit()
    cli("-m", *OWN, "model.target=net.py:Net", *HASTY)
    git("checkout", "-b", "feature")
    commit()
    Path("net.py").unlink()
    broken = {commit("It has no model")}
    edit(fails_at=1)
    broken.add(commit())
    edit(mib=2)
    hungry = commit()
    edit(seconds=0.0042, mib=2)
    slow = commit()
    commit()
    git("checkout", "main")
    commit()
    git("merge", "--no-ff", "--no-edit", "feature")
    before = fingerprint()

    found = json.loads(cli("bisect", "gate", good, "HEAD", "--by", "time", "--format", "json").out)
    assert (found["commit"], found["against"], found["verdict"]) == (slow, hungry, "slower")
    assert found["ratio_low"] <= found["ratio"] == pytest.approx(1.05, 1e-3) and set(found["skipped"]) <= broken

    out = cli("bisect", "gate", good, "HEAD", code=1).out
    assert "is one of these" in out and all(suspect in out for suspect in (hungry, *broken)) and slow not in out
    assert "has no net.py" in out and "1.00 MiB allocated in the operator aten::empty" in out and "--by time" in out
    assert fingerprint() == before
    assert "no ancestor" in cli("bisect", "gate", "HEAD", good, code=2).err
    same = bench_runner.bisect("gate", slow, "HEAD", progress=False)
    assert (same["commit"], same["outcome"]) == (None, "no_regression")


BLOCKS = """
import sys, time, torch
sys.path.append({tests!r})
from fake_clock import spend
class Slow(torch.nn.Linear):
    def forward(self, x):
        spend(0.001 + {seconds})
        time.sleep(10 * {seconds})  # The profiler goes by the real clock.
        return super().forward(x)
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = torch.nn.Linear(4, 4), Slow(4, 4)
    def forward(self, image):
        return self.head(self.stem(image))
"""


@pytest.mark.slow
def test_a_regression_in_training_under_a_root_is_traced_to_its_module_by_its_own_name(cli):
    for seconds in (0, 0.001):
        write("code/blocks.py", BLOCKS.format(tests=str(ROOT / "tests"), seconds=seconds))
        commit()
    model = ["model.target=blocks:Net", "model.root=code", "model.input={image:[batch,4]}"]
    cli("-m", *OWN, *model, "suite=train", *HASTY)
    out = cli("compare", "gate", *GATE, "--a-ref", "HEAD~1", code=1).out
    assert "A imported code/blocks.py" in out and "takes 100.0% longer" in out
    assert re.findall("in the module (.*)", out) == ["head (Slow)"]


def test_a_shallow_clone_is_told_how_to_get_its_commits():
    commit()
    commit()
    subprocess.run(["git", "clone", "-q", "--depth=1", f"file://{Path.cwd()}", "../shallow"], check=True)
    with pytest.raises(UsageError, match="git fetch --unshallow"):
        Repository(Path("../shallow")).resolve("HEAD~1")
