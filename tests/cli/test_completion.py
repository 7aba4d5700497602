import os
import select
import shutil
import subprocess
import sys
import time

import pytest

from bench_runner.cli.commands import COMMANDS
from bench_runner.cli.completion.scripts import INSTALL_LINES
from bench_runner.cli.main import main
from bench_runner.config.planning.planner import plan_sweep
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from tests.harness import ROOT, write

SWEEP_NAME = "my study; $(touch ran)"


@pytest.fixture
def signature():
    """Writes a config folder, and a store with one experiment in a named sweep."""
    write("conf/model/slim.yaml", "defaults: [waveunet]\nwidth: ${width}")
    write("conf/model/broken.yaml", "a: [")
    write("conf/experiment/study.yaml", "# @package _global_\ndefaults: [override /model: slim]\nwidth: 4")
    experiments = plan_sweep([]).experiments
    store = Store("there")
    store.save_experiments(experiments)
    with Sweep.create(store.sweeps_dir, experiments, SWEEP_NAME, "test").claimed():
        return experiments[0].signature


@pytest.fixture
def offered(capfd, monkeypatch):
    def query(line):
        monkeypatch.setenv("COMP_LINE", f"bench-runner {line}")
        assert main(["-sc", "query=fish"]) == 0
        return capfd.readouterr().out.splitlines()

    return query


@pytest.mark.quick
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("repro", "reproduce"),
        ("output_dir=x sho", "show"),
        ("--config-", "--config-dir --config-name --config-path"),
        ("--cfg ", "all hydra job"),
        ("show --format=c", "--format=csv"),
        ("-sc install=", "install=bash install=fish install=zsh"),
        ("precis", "precision. precision="),
        ("precision=amp", "precision=amp_bf16 precision=amp_fp16"),
        ("-m precision=fp32,amp_b", "precision=fp32,amp_bf16"),
        ("'suite=[train,inf", "suite=[train,inference"),
        ("baseline.optimize=ji", "baseline.optimize=jit"),
        ("tune timing.w", "timing.warmup="),
        ("dry_run=", "dry_run=false dry_run=true"),
        ("precision.weights=fp", "precision.weights=fp16 precision.weights=fp32"),
        ("suite=inference suite.", "suite.inference."),
        ("model.wi", ""),
        ("model=waveunet model.wi", "model.width="),
        ("launcher=slurm launcher.partit", "launcher.partition="),
        ("-cd conf model=sl", "model=slim"),
        ("-cd conf +exp", "+experiment="),
        ("--config-path=conf +experiment=", "+experiment=study"),
        ("-cd conf +experiment=study model.wi", "model.width="),
        ("-cd conf +experiment=study wid", "width="),
        ("-cd conf model=broken batch_", "batch_size="),
        ("list ", "output_dir="),
        ("show output_dir=~no-such-user ", ""),
        ("profile -- python --he", ""),
        ("pins", ""),
    ],
)
def test_what_is_offered(signature, offered, line, expected):
    assert offered(line) == expected.split()


@pytest.mark.quick
def test_every_command_and_what_the_store_holds(signature, offered):
    assert set(offered("")) > set(COMMANDS) - {""}
    assert offered("export output_dir=there ") == [signature]
    assert offered("resume hydra.sweep.dir=there my") == [SWEEP_NAME]
    assert {signature, SWEEP_NAME} < set(offered(f"compare output_dir=there {signature} "))
    assert signature not in offered(f"reproduce output_dir=there {signature} ")


def test_a_query_imports_nothing_slow():
    code = (
        "import sys; from bench_runner.cli.main import main; main(['-sc', 'query=bash'])\n"
        "assert not {'bs4', 'hydra', 'omegaconf', 'pydantic', 'rich'} & set(sys.modules)"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT), "COMP_LINE": "bench-runner model=waveunet model.wi"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "model.width=\n"


# A query goes to bench-runner, and any other command only notes its words.
_PROGRAM = f"""#!/bin/sh
if [ "$1" = -sc ]; then PYTHONPATH='{ROOT}' exec '{sys.executable}' -m bench_runner "$@"; fi
printf '%s\\n' "$@" > typed.tmp && mv typed.tmp typed
"""
_SHELLS = {"bash": ["--norc", "-i"], "zsh": ["-f", "-i"], "fish": ["--no-config", "-i"]}


class Terminal:
    """An interactive shell on a pseudo-terminal."""

    def __init__(self, shell, folder):
        write(folder / "bin/bench-runner", _PROGRAM).chmod(0o755)
        self._typed = folder / "typed"
        self._keyboard, screen = os.openpty()
        environment = {"PATH": f"{folder}/bin:{os.environ['PATH']}", "HOME": str(folder), "TERM": "dumb"}
        self._process = subprocess.Popen(
            ["setsid", "--ctty", shell, *_SHELLS[shell]], stdin=screen, stdout=screen, stderr=screen, env=environment
        )
        os.close(screen)

    def words_after(self, keys):
        """Types a line that ends in a call of bench-runner, and returns that call's words."""
        os.write(self._keyboard, f"{keys}\n".encode())
        shown = b""
        deadline = time.monotonic() + 60
        while not self._typed.exists():
            assert time.monotonic() < deadline, shown
            if select.select([self._keyboard], [], [], 0.02)[0]:
                shown += os.read(self._keyboard, 4096)
        words = self._typed.read_text().splitlines()
        self._typed.unlink()
        return words

    def close(self):
        self._process.kill()
        self._process.wait()
        os.close(self._keyboard)


@pytest.mark.parametrize(("shell", "installed"), [("bash", "bash"), ("zsh", "zsh"), ("zsh", "bash"), ("fish", "fish")])
def test_in_a_real_shell(signature, tmp_path, shell, installed):
    for program in (shell, "setsid"):
        if not shutil.which(program):
            pytest.skip(f"needs {program}")
    write("weights/best one.ckpt", "")
    completed = {
        "repro\t--snaps\t": ["reproduce", "--snapshot"],
        "batch_s\t4 -m precision=fp32,amp_b\tmodel=waveu\tmodel.wi\t8": [
            *("batch_size=4", "-m", "precision=fp32,amp_bf16", "model=waveunet", "model.width=8")
        ],
        "-cd conf +exper\t\t'model=sl\t": ["-cd", "conf", "+experiment=study", "model=slim"],
        f"export output_dir=there {signature[:2]}\t": ["export", "output_dir=there", signature],
        "status output_dir=there my\t": ["status", "output_dir=there", SWEEP_NAME],
        "model.checkpoint=weights/be\t": ["model.checkpoint=weights/best one.ckpt"],
    }
    terminal = Terminal(shell, tmp_path)
    try:
        terminal.words_after(f"{INSTALL_LINES[installed]}; bench-runner installed")
        assert {keys: terminal.words_after(f"bench-runner {keys}") for keys in completed} == completed
        terminal.words_after(f"{INSTALL_LINES[installed].replace('install', 'uninstall')}; bench-runner uninstalled")
        assert terminal.words_after("bench-runner repro\t") == ["repro"]
    finally:
        terminal.close()
    assert not (tmp_path / "ran").exists()


def test_an_outside_plugin_has_its_option_and_its_keys(tmp_path):
    write("site/pausing-1.dist-info/METADATA", "Name: pausing\nVersion: 1\n")
    write("site/pausing-1.dist-info/entry_points.txt", "[bench_runner.modes]\npausing = pausing:Spec\n")
    spec = "class Spec(ModeSpec):\n    implementation = 'pausing:Mode'\n    pause_s: float | None = None\n"
    write("site/pausing.py", f"from bench_runner.backends.spec import ModeSpec\n{spec}")

    def query(line):
        environment = os.environ | {"PYTHONPATH": f"{ROOT}:{tmp_path}/site", "COMP_LINE": f"bench-runner {line}"}
        command = [sys.executable, "-m", "bench_runner", "-sc", "query=bash"]
        return subprocess.check_output(command, env=environment, text=True).split()

    assert query("optimize=pau") == ["optimize=pausing"]
    assert query("optimize=pausing optimize.pau") == ["optimize.pause_s="]
