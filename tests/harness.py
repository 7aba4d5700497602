"""Overrides that many tests share, and waiting for real processes."""

import csv
import importlib.util
import re
import time
from pathlib import Path

import psutil
import pytest

from bench_runner.config.planning.planner import plan_sweep

ROOT = Path(__file__).parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"
QUICK = ["device=cpu", "timing.warmup=1", "timing.iterations=2", "timing.processes=1", "threads=1"]
COMPARED = [*QUICK, "timing.processes=3", "timing.iterations=6"]
QUICK += ["baseline.enabled=false", "verify.enabled=false"]
VERIFIED = [*QUICK, "verify.enabled=true"]

needs_shared_data = pytest.mark.skipif(not SHARED_DATA.exists(), reason="needs the real configs in ../shared/data")


def known(name, shape="[batch,4]", **kwargs):
    target = f"model.target={ROOT}/tests/known_models.py:{name}"
    return ["model=custom", target, f"model.input={shape}", *(f"+model.kwargs.{k}={v}" for k, v in kwargs.items())]


def ordinary(name, shape="[batch,16]", **kwargs):
    return [*known(name, shape, **kwargs), f"model.target={ROOT}/tests/ordinary_models.py:{name}"]


def hungry(name, shape="[batch,256]", **kwargs):
    return [*known(name, shape, **kwargs), f"model.target={ROOT}/tests/memory/hungry_models.py:{name}"]


def convnet(**kwargs):
    return [*known("small_convnet", "[batch,3,chunk,chunk]", **kwargs), "model.task=classification", "chunk_size=8"]


def _of_known_data(key, name, kwargs):
    return [
        f"{key}=custom",
        f"{key}.target={ROOT}/tests/known_data.py:{name}",
        *(f"+{key}.kwargs.{k}={v}" for k, v in kwargs.items()),
    ]


def steps(**kwargs):
    return [*_of_known_data("model", "Steps", kwargs), "model.input=[batch,4]"]


def delayed(**kwargs):
    return _of_known_data("data", "Delayed", kwargs)


def on_fake_clock(*overrides):
    return [re.sub(r"/known_(models|data)\.py:", "/fake_clock.py:", override) for override in overrides]


def clocked(name, **kwargs):
    return on_fake_clock(*known(name, **kwargs))


def separator():
    return [*_of_known_data("model", "SharesOut", {}), "model.task=separation", "model.sample_rate=8000"]


def write_track(folder, signals, channels=2, suffix=".wav"):
    import soundfile

    Path(folder).mkdir(parents=True)
    for name, signal in zip(("drums", "bass", "other", "vocals"), signals, strict=True):
        soundfile.write(f"{folder}/{name}{suffix}", signal[:, None].repeat(channels, 1), 8000)


def experiment(*overrides, **options):
    (only,) = plan_sweep(overrides, **options).experiments
    return only


def config_of(*overrides):
    return experiment(*overrides).config


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def expected_rows(name):
    """The rows of a table of real files' right answers, as test parameters. One skipped one if it is not here."""
    path = SHARED_DATA / name / "expected.tsv"
    if not path.exists():
        return [pytest.param(None, marks=needs_shared_data)]
    rows = list(csv.DictReader(path.read_text().splitlines(), delimiter="\t"))
    return [pytest.param(row, id=next(iter(row.values()))) for row in rows]


def column(rows, name):
    return [row[name] for row in rows]


def wait_until(condition, seconds=90, pause_s=0.05):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, "waited in vain"
        time.sleep(pause_s)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def hanging_pids():
    """The processes of `Misbehaves(how=hang)`, once it hangs."""
    wait_until(Path("pids").exists)
    return [int(pid) for pid in Path("pids").read_text().split()]


def exported(name, shape="[batch,16]", **kwargs):
    return [*known(name, shape, **kwargs), f"model.target={ROOT}/tests/exported_models.py:{name}", "suite=inference"]


def needs(*modules):
    missing = [module for module in modules if not importlib.util.find_spec(module)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def kept(name, example=None, step=None, file="kept_models.py"):
    keys = {"example": example, "step": step}
    own = [f"model.{key}={ROOT}/tests/kept_models.py:{value}" for key, value in keys.items() if value]
    return ["model=custom", f"model.target={ROOT}/tests/{file}:{name}", *own]


def tricky(name, shape=None, example=None, **kwargs):
    file = f"{ROOT}/tests/tricky_models.py"
    given = f"model.input={shape}" if shape else f"model.example={file}:{example}"
    return [
        "model=custom",
        f"model.target={file}:{name}",
        given,
        *(f"+model.kwargs.{k}={v}" for k, v in kwargs.items()),
    ]
