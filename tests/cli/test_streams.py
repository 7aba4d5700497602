"""Commands whose output cannot be written, or whose locale knows only ASCII."""

from pathlib import Path

import pandas
import pytest

from tests.harness import QUICK, known, write

SCALES = [*QUICK, *known("Scales"), "suite=inference", "timing.processes=2"]
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.fixture
def full():
    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    with Path("/dev/full").open("w") as device:
        yield device


@pytest.mark.slow
def test_output_to_a_full_device(cli, start, full):
    cli(*SCALES, "name=x")
    for words in (["--help"], ["show"], ["show", "--format", "json"], ["logs", "x"]):
        process = start(*words, stdout=full, env={"PYTHONUNBUFFERED": ""})
        (line,) = process.communicate()[1].splitlines()
        assert process.returncode == 1 and "the output or a temporary file: No space left on device" in line


def test_a_sweep_goes_on_when_its_progress_cannot_be_written(start, full):
    process = start(*SCALES, stderr=full)
    assert "signature" in process.communicate()[0]
    assert process.returncode == 0 and pandas.read_parquet("outputs/results.parquet").status.tolist() == ["ok"]


@pytest.mark.slow
def test_an_ascii_locale(start):
    write("conf/sweep/mine.yaml", "grid: {model.label: café}")
    process = start(*SCALES, "sweep=mine", "--config-dir", "conf", env=ASCII)
    out, err = process.communicate()
    assert process.returncode == 0 and r"caf\xe9" in out and (out + err).isascii() and r"\xb" not in out
    assert pandas.read_parquet("outputs/results.parquet").model.tolist() == ["café"]
    write("conf/sweep/mine.yaml", "grid: {output_dir: café}")
    for words in (["sweep=mine", "--config-dir", "conf"], ["model.label=café"]):
        process = start(*words, "dry_run=true", env=ASCII)
        (line,) = process.communicate()[1].splitlines()
        assert process.returncode and "PYTHONUTF8=1" in line
