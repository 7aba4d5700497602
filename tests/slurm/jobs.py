"""A model that a test can hold up inside a job, and looking at what the jobs did."""

from pathlib import Path

import pandas

from bench_runner.store.rows import sweep_rows
from bench_runner.store.submission import submissions_of
from tests.harness import QUICK, wait_until, write

MODEL = """
import os, time
from pathlib import Path
import torch

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, {width})

    def forward(self, x):
        here = Path({folder!r})
        if (here / f"hold-{{len(x)}}").exists():
            (here / f"pid-{{len(x)}}").write_text(str(os.getpid()))
            (here / f"pid-{{len(x)}}").rename(here / f"held-{{len(x)}}")
        while (here / f"hold-{{len(x)}}").exists():
            time.sleep(0.05)
        if (here / f"fail-{{len(x)}}").exists():
            raise ValueError("told to fail")
        return super().forward(x)
"""
NET = [*QUICK, "model=custom", "model.target=net.py:Net", "model.input=[batch,4]", "suite=inference"]
SUBMIT = ["-m", *NET, "launcher=slurm"]
DETACHED = [*SUBMIT, "launcher.wait=false"]


def write_model(width=2):
    write("net.py", MODEL.format(width=width, folder=str(Path.cwd())))


def hold(*batch_sizes):
    for size in batch_sizes:
        Path(f"hold-{size}").touch()


def held(batch_size):
    """The process that runs that batch size, once it is held."""
    wait_until(Path(f"held-{batch_size}").exists, 180)
    pid = int(Path(f"held-{batch_size}").read_text())
    Path(f"held-{batch_size}").unlink()
    return pid


def release():
    for path in Path().glob("hold-*"):
        path.unlink()


def job_ids(store, submission=-1):
    return [job.id for job in submissions_of(store.latest_sweep())[submission].jobs]


def statuses(store):
    return {row["batch_size"]: row["status"] for row in sweep_rows(store, store.latest_sweep())}


def parquet(store):
    """Read as a user would, with no command that could bring it up to date."""
    return pandas.read_parquet(store.results_path).sort_values("position", kind="stable")


def only_row(store):
    (row,) = parquet(store).astype(object).where(lambda table: table.notna(), None).itertuples()
    return row


def assert_complete(store, count):
    """Every experiment has one row, and was measured only once."""
    table = parquet(store)
    assert list(table.position) == list(range(count)) and set(table.status) == {"ok"}
    assert len(list(store.root.glob("xps/*/runs/*.json"))) == count
