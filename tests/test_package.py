import os
import subprocess
import sys
import zipfile

from tests.harness import ROOT


def test_the_wheel_ships_conf_and_plans_on_its_own(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall("site")
    command = [sys.executable, "-m", "bench_runner", "sweep=demo", "--info", "searchpath"]
    out = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": "site"}, text=True)
    assert str(tmp_path / "site/bench_runner/conf") in out


def test_the_reference_pages_are_current():
    subprocess.run([sys.executable, ROOT / "docs/generate.py", "--check"], check=True)
