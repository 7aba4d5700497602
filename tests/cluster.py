"""The throwaway SLURM cluster that tests submit to. They never use one that is already there."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.harness import ROOT, wait_until

SCRIPT = ROOT / "tests/slurm/local-slurm"


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.conf = str(folder / "slurm.conf")

    def run(self, *command):
        environment = os.environ | {"SLURM_CONF": self.conf}
        return subprocess.check_output(list(map(str, command)), env=environment, text=True)

    def jobs(self, states="PENDING,RUNNING,COMPLETING,REQUEUED"):
        return self.run("squeue", "-h", "-r", "-t", states, "-o", "%i").split()

    def state(self, job_id):
        return self.run("squeue", "-h", "-r", "-t", "all", "-j", job_id, "-o", "%T").strip()

    def wait_until_empty(self, seconds=400):
        wait_until(lambda: not self.jobs(), seconds, pause_s=0.25)

    def daemon(self, name):
        return int((self.folder / "run" / f"{name}.pid").read_text())

    def revive(self):
        self.run(SCRIPT, "revive", self.folder)
        for node in self.run("sinfo", "-h", "-N", "-p", "gpu", "-t", "down,drain", "-o", "%N").split():
            subprocess.run(["scontrol", "update", f"nodename={node}", "state=resume"], capture_output=True)

    @contextmanager
    def paused(self):
        """Jobs are taken, and wait."""
        self.run("scontrol", "update", "partitionname=gpu", "state=down")
        try:
            yield
        finally:
            self.run("scontrol", "update", "partitionname=gpu", "state=up")


@contextmanager
def started(port=16817, **settings):
    """Each of xdist's processes has a cluster of its own."""
    wanted = os.environ.get("TEST_CLUSTER")
    if not wanted:
        pytest.skip("needs the test cluster: `make test-slurm` starts it")
    folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))  # short, for its sockets
    settings["port"] = port + 100 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    environment = os.environ | {f"LOCAL_SLURM_{name.upper()}": str(value) for name, value in settings.items()}
    with SCRIPT.open() as script:
        fcntl.flock(script, fcntl.LOCK_EX)  # Only one may install packages at a time.
        up = subprocess.run([SCRIPT, "up", folder], env=environment, capture_output=True, text=True)
    if up.returncode:
        (pytest.fail if wanted == "required" else pytest.skip)(f"the test cluster does not start: {up.stderr[-2000:]}")
    try:
        yield Cluster(folder)
    finally:
        subprocess.run([SCRIPT, "down", folder], check=True)
        shutil.rmtree(folder)
