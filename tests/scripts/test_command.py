"""Which commands may follow `--`, and where an export's run.py goes in them."""

import shlex
import sys
from pathlib import Path

import pytest

from bench_runner.core.errors import UsageError
from bench_runner.scripts.command import ScriptCommand
from tests.scripts.counted import write

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    """A folder with a script, and a PATH of programs that are never run."""
    python = tmp_path / "bin/python"
    for name, text in {
        "python": "",
        "bash": "",
        "taskset": "",
        "demucs": f"#!{python}\n",
        "accelerate": f"#!{python}\n",
        "torchrun": f"#!/bin/sh\n'''exec' \"{python}\" \"$0\" \"$@\"\n' '''\n",
        "tool": "#!/usr/bin/env -S python -u\n",
        "isolated": f"#!{python} -E\n",
    }.items():
        write(f"bin/{name}", text).chmod(0o755)
    write("train.py", "")
    write("run.sh", "")
    write("notes.txt", "")
    monkeypatch.setenv("PATH", str(python.parent))


def parse(line):
    return ScriptCommand.parse(shlex.split(line))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("python train.py -I -m x", "python RUN train.py -I -m x"),
        ("python -u -X dev -Wignore::ImportWarning train.py", "python -u -X dev -W ignore::ImportWarning RUN train.py"),
        ("python -umpackage.cli -E", "python -u RUN -m package.cli -E"),
        ("env A=b python train.py", "env A=b python RUN train.py"),
        ("taskset -c 0 python train.py", "taskset -c 0 python RUN train.py"),
        ("demucs -n htdemucs", "BIN/python RUN BIN/demucs -n htdemucs"),
        ("tool x", "python -u RUN BIN/tool x"),
        (
            "torchrun --nproc_per_node 2 --standalone train.py --lr 1",
            "BIN/python BIN/torchrun --nproc_per_node 2 --standalone RUN train.py --lr 1",
        ),
        (
            "python -m torch.distributed.run -m --nnodes=1 package -m",
            "python -m torch.distributed.run --nnodes=1 RUN -m package -m",
        ),
        ("accelerate launch --cpu train.py", "BIN/python BIN/accelerate launch --cpu RUN train.py"),
    ],
)
def test_run_py_goes_before_what_runs_the_model(line, expected, tmp_path):
    assert str(parse(line).through(Path("RUN"))) == expected.replace("BIN", str(tmp_path / "bin"))


@pytest.mark.parametrize(
    "line", ["bash run.sh python", "python -c pass", "torchrun --no-python x", "python -m torch.distributed.launch x"]
)
def test_some_commands_run_but_have_no_place_for_run_py(line):
    command = parse(line)
    with pytest.raises(UsageError, match=r"run\.py"):
        command.through(Path("RUN"))


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("", "python script.py"),
        ("env A=b", "python script.py"),
        ("python", "python script.py"),
        ("python -i train.py", "input"),
        ("python -uI train.py", "-I"),
        ("python -S -m package", "-S"),
        ("taskset 1 python -E train.py", "-E"),
        ("isolated", "-E"),
        ("python trian.py", "Did you mean train.py"),
        ("trian.py", "Did you mean train.py"),
        ("python3.99 train.py", sys.executable),
        ("notes.txt", "interpreter"),
        ("sbatch run.sh", "Run bench-runner there"),
        ("'python train.py'", "without quotes"),
        ("--seconds 3 python train.py", "before --"),
        ("python train.py --list=/dev/fd/63", "/dev/fd/63"),
    ],
)
def test_a_command_that_cannot_run_is_refused_with_the_cause(line, named):
    with pytest.raises(UsageError) as caught:
        parse(line)
    assert named in str(caught.value)


def test_a_bare_script_gets_its_interpreter():
    assert parse("train.py x").words == (sys.executable, "train.py", "x")
    assert parse("A=b run.sh x").words == ("A=b", "bash", "run.sh", "x")


def test_the_interpreter_is_found_as_the_command_would_find_it(tmp_path):
    other = tmp_path / "other/python"
    other.parent.mkdir()
    other.symlink_to(sys.executable)
    assert parse("demucs").python == str(tmp_path / "bin/python")
    assert parse("other/python train.py").python == str(other)
    assert parse("env PATH=other python train.py").python == str(other)
    assert parse("bash run.sh").python is None


def test_env_changes_the_environment(monkeypatch):
    monkeypatch.setenv("GONE", "1")
    command = parse("env -u GONE A=b=c python train.py B=d")
    assert command.program_words == ("python", "train.py", "B=d")
    assert command.environment()["A"] == "b=c"
    assert "GONE" not in command.environment()
    assert parse("env -i A=b bin/python train.py").environment() == {"A": "b"}


def test_a_token_is_passed_on_but_not_shown():
    command = parse("env HF_TOKEN=first python train.py --token second")
    assert command.words[-1] == "second"
    assert "first" not in str(command)
    assert "second" not in str(command)
