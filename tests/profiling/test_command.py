"""`profile` from the command line and from Python: what it prints, and what it writes."""

import json
import sys
from pathlib import Path

import pytest

import bench_runner
from bench_runner.profiling.profile import Phase
from tests.stored import command

SCRIPT = """\
import torch
print("the script's own output")
net = torch.nn.Linear(64, 64).eval()
with torch.no_grad():
    for _ in range(20):
        net(torch.ones(8, 64))
"""


@pytest.fixture
def script():
    Path("infer.py").write_text(SCRIPT)
    return [sys.executable, "infer.py", "--token", "SWORDFISH"]


def test_json_is_one_object_and_the_page_goes_into_the_store(script):
    found = json.loads(command("profile", "--format", "json", "output_dir=runs", "--", *script).out)
    assert list(found["step_phases_s"]) == list(Phase) and isinstance(found["findings"], list)
    assert [(module["calls"], module["shapes"]) for module in found["modules"]] == [(20, [[[8, 64]]])]
    page = Path(found["page"])
    assert page.parent == Path("runs/profiles").absolute() and "infer.py:6" in page.read_text()
    assert "SWORDFISH" not in page.read_text() + json.dumps(found)
    assert sorted(path.name for path in Path().iterdir()) == ["infer.py", "runs"]


def test_the_function_replaces_an_earlier_page(script, capfd):
    page = Path("page.html").absolute()
    page.write_text("<title>An earlier profile · bench-runner</title>")
    found = bench_runner.profile(script, seconds="5s", out=page, progress=False)
    assert (found["modules"][0]["calls"], found["page"]) == (20, str(page))
    assert "infer.py:6" in page.read_text() and not Path("outputs").exists()
    assert capfd.readouterr() == ("", "")


@pytest.mark.quick
@pytest.mark.parametrize(
    "option",
    ["--out=infer.py", "--out=mine.html", "--out=folder.html", "--out=infer.py/a.html", "output_dir=infer.py"],
)
def test_a_page_that_cannot_be_written_is_refused_before_the_script_runs(script, option, monkeypatch):
    monkeypatch.setattr("bench_runner.cli.profile.profile_script", lambda *_: pytest.fail("The script ran."))
    Path("mine.html").write_text("<title>Mine</title>")
    Path("folder.html").mkdir()
    command("profile", option, "--", *script, code=2)
    assert (Path("infer.py").read_text(), Path("mine.html").read_text()) == (SCRIPT, "<title>Mine</title>")


@pytest.mark.quick
@pytest.mark.parametrize(
    "arguments", [{"command": ""}, {"command": "python 'a"}, {"command": 3}, {"seconds": 0}, {"seconds": None}]
)
def test_the_function_refuses_wrong_arguments(script, arguments):
    with pytest.raises(bench_runner.UsageError):
        bench_runner.profile(**{"command": script} | arguments)
