"""The user's own command on our command line."""

import shlex

import pytest

from bench_runner.cli.parsers import parse
from tests.stored import command

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("profile python x.py --lr 3 --format yaml", "profile -- python x.py --lr 3 --format yaml"),
        ("profile --seconds 5 x.py a=1", "profile --seconds 5 -- python x.py a=1"),
        ("profile -m demucs song.wav", "profile -- python -m demucs song.wav"),
        ("profile output_dir=runs my-tool --help", "profile output_dir=runs -- my-tool --help"),
        ("tune --out python python x.py", "tune --out python -- python x.py"),
        ("fit torchrun --nproc-per-node 2 x.py", "fit -- torchrun --nproc-per-node 2 x.py"),
        ("-m precision=fp32,bf16 .venv/bin/python3 x.py", "-m precision=fp32,bf16 -- .venv/bin/python3 x.py"),
        ("profile", "profile -- python script.py"),
    ],
)
def test_a_forgotten_double_dash_gets_the_right_command(typed, hint):
    assert command(*shlex.split(typed), code=2).err.endswith(f" bench-runner {hint}\n")


@pytest.mark.parametrize("name", [[], ["fit"], ["tune"], ["profile"]])
def test_seconds_need_a_script(name):
    assert "-- python script.py" in command(*name, "--seconds", "5", code=2).err
    _, arguments = parse([*name, "--seconds", "2min", "--", "python", "x.py", "--seconds", "1", "--", "a=1"])
    assert (arguments.seconds, arguments.overrides) == (120, [])
    assert arguments.script == ["python", "x.py", "--seconds", "1", "--", "a=1"]


@pytest.mark.parametrize("seconds", ["0", "nan", "inf", "soon", "", "5GiB"])
def test_unusable_seconds_are_refused(seconds):
    with pytest.raises(SystemExit, match="2"):
        parse(["profile", "--seconds", seconds, "--", "python", "x.py"])


def test_a_flags_value_is_no_script():
    assert parse(["tune", "--config-dir", "python", "--out", "fast.py", "model=resnet18"])[1].script is None
