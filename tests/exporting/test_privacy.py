"""An export is meant to be shared."""

import os
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import bench_runner
from bench_runner.core.atomic import new_folder
from tests.exporting.folders import BRIEFLY, alone
from tests.harness import ROOT, VERIFIED, needs, write

SETTINGS = """
from dataclasses import dataclass
SCALE, TOKEN = 3.0, "hunter2-a"
OPTIONS = {"shift": 1.0, "api_key": "hunter2-b"}
DATABASE = "postgres://me:hunter2-c@db"
@dataclass
class Limits:
    most: float = 50.0
    login: str = "hunter2-d"
LIMITS = Limits()
"""
NET = """
import torch, settings
from settings import DATABASE, LIMITS, OPTIONS
class Net(torch.nn.Linear):
    def __init__(self, token):
        super().__init__(8, 4)
        self.token, self.found = token, len(settings.TOKEN)
    def forward(self, x):
        return self.scaled(super().forward(x)).clamp(max=LIMITS.most) + OPTIONS["shift"]
    def scaled(self, x):
        return x * settings.SCALE
    def upload(self):
        return DATABASE, settings.TOKEN
"""


def contents(folder):
    """Of every file, and of every member of an archive."""
    for file in filter(Path.is_file, Path(folder).rglob("*")):
        yield file, file.read_bytes()
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                yield from ((file / name, archive.read(name)) for name in archive.namelist())


def holding(folder, *private):
    return [(str(file), secret) for file, content in contents(folder) for secret in private if secret in content]


@pytest.fixture
def model(monkeypatch):
    write("settings.py", SETTINGS)
    write("net.py", NET)
    torch.save(torch.randn(12, 8, generator=torch.Generator().manual_seed(0)) + 7, "private-inputs.pt")
    return [
        "model=custom",
        "model.target=net.py:Net",
        "+model.kwargs.token=hunter2-e",
        "suite=inference",
        "batch_size=2",
    ]


def first_row():
    return torch.load("private-inputs.pt")[0].numpy().tobytes()


@pytest.mark.parametrize(
    "mode",
    [
        "jit",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("compile", "aot")),
        *(pytest.param(name, marks=[needs(name), pytest.mark.slow]) for name in ("onnxruntime", "openvino")),
    ],
)
def test_it_holds_no_secret_sample_path_or_host(exported_from, model, mode, cli):
    made = exported_from(*model, "model.example=private-inputs.pt", f"optimize={mode}")
    assert made["input"] == "the model's example" and "hostname" not in made
    folders = [os.fsencode(folder) for folder in (Path.cwd(), ROOT, sys.prefix)]
    rows = [row.numpy().tobytes() for row in torch.load("private-inputs.pt")]
    assert not holding("out", b"hunter2", b"private-inputs", f'"{socket.gethostname()}"'.encode(), *folders, *rows)
    alone("""
        net, x = original().inner, torch.randn(2, 8)
        fast = model.load()
        assert error(fast(x), (x @ net.weight.T + net.bias) * 3 + 1) < 1e-5 and model.calls(fast)["fast"] == 1
    """)


@pytest.mark.slow
def test_check_says_what_it_ran_on_and_takes_real_input(sweep, cli, model):
    (row,) = sweep(*VERIFIED, *model, "model.input=[batch,8]", "verify.input=private-inputs.pt", "optimize=jit")
    for out, more in (("out", []), ("kept", ["--keep-samples"])):
        cli("export", row["signature"], "--out", out, "--untrained", *more, *BRIEFLY)
    assert holding("kept", first_row()) and not holding("out", first_row())
    results = [
        bench_runner.check(*words, *BRIEFLY, progress=False)
        for words in (["out"], ["out", "verify.input=private-inputs.pt"], ["kept"])
    ]
    assert [result["input"] for result in results] == ["made-up input", "private-inputs.pt", "a real file"]
    assert all(result["relative_error"] < 1e-6 for result in results) and results[1]["verified_items"] == 12


def test_the_next_run_removes_what_a_killed_one_left():
    code = "from bench_runner.core.atomic import new_folder; import pathlib, sys\n"
    code += "with new_folder(pathlib.Path(sys.argv[1])) as folder: print(flush=True); input()"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"PYTHONPATH": str(ROOT)}}
    killed, living = (subprocess.Popen([sys.executable, "-c", code, name], **options) for name in ("a", "b"))
    killed.stdout.readline(), living.stdout.readline()
    killed.kill()
    killed.communicate()
    with new_folder(Path("c")):
        pass
    living.communicate(b"\n")
    assert sorted(path.name for path in Path().iterdir()) == ["b", "c"]
