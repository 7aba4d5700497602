import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import submitit  # noqa: F401  # It closes all log handlers when imported, and later one may hold pytest's stream.

from bench_runner.cli import checkup
from bench_runner.cli.main import main
from bench_runner.comparing import live
from bench_runner.config.planning.planner import plan_sweep
from bench_runner.portable.usage_statistics import switch_off_usage_statistics
from bench_runner.report.progress import Progress
from bench_runner.run import local
from bench_runner.run import sweep as sweeps
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.pool import WorkerPool
from bench_runner.store.rows import sweep_rows
from bench_runner.store.store import Store
from tests.cluster import started
from tests.harness import QUICK, ROOT

switch_off_usage_statistics()  # Some tests import the runtimes themselves.


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return min(len(os.sched_getaffinity(0)), 8) if hasattr(os, "sched_getaffinity") else 0


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node, error):
    """xdist does not say what killed one of its processes."""
    if error:
        print(f"\n{node.gateway.id} ended with {node.gateway._io.wait()}. The kernel's last messages:", file=sys.stderr)
        subprocess.run("dmesg | tail -n 30 >&2", shell=True)


def pytest_configure(config):
    """Each of xdist's processes gets cores of its own, since sweeps that share one wait for each other."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background command starts with it ignored.
    worker = getattr(config, "workerinput", None)
    if worker and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        first = int(worker["workerid"].removeprefix("gw")) % len(cores)
        os.sched_setaffinity(0, cores[first :: worker["workercount"]])


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "outputs")


@pytest.fixture(scope="session")
def pool():
    with WorkerPool() as pool:
        yield pool


@pytest.fixture
def warm_server(pool, monkeypatch):
    """Lends sweeps one real fork server, which saves importing torch for every test."""

    class Lent:
        def __enter__(self):
            return pool

        def __exit__(self, *_):
            pass

    for module in (local, live, checkup):
        monkeypatch.setattr(
            module, "WorkerPool", lambda *_, python=None: WorkerPool(python=python) if python else Lent()
        )


@pytest.fixture
def warm_compiler(pool, monkeypatch):
    """One compile cache for all measurements, where a test is not about a cold compile, which takes half a minute."""
    shared = pool.scratch_dir / "inductor"
    shared.mkdir(exist_ok=True)
    begin = WorkerFactory.__init__

    def with_shared_cache(factory, *arguments, **keywords):
        begin(factory, *arguments, **keywords)
        Path(factory.build["cache_dir"], "inductor").symlink_to(shared)

    monkeypatch.setattr(WorkerFactory, "__init__", with_shared_cache)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(shared))


@pytest.fixture
def sweep(store, warm_server):
    """Runs a quick sweep in real workers, and returns its rows."""

    def run(*overrides, base=QUICK):
        outcome = sweeps.start(store, plan_sweep([*base, *overrides]), "test", Progress(io.StringIO(), store))
        assert outcome.stopped_by is None
        return sweep_rows(store, outcome.sweep)

    return run


@pytest.fixture
def cli(warm_server, capfd):
    """Runs a command in this process, with real workers."""

    def run(*words, code=0):
        capfd.readouterr()
        returned = main([str(word) for word in words])
        result = capfd.readouterr()
        assert returned == code, result.out + result.err
        return result

    return run


@pytest.fixture
def start():
    """Starts a command as a process of its own."""
    started = []

    def run(*words, env=(), **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
        environment = os.environ | {"PYTHONPATH": path} | dict(env)
        started.append(subprocess.Popen([sys.executable, "-m", "bench_runner", *words], env=environment, **options))
        return started[-1]

    yield run
    for process in started:
        with process:
            process.kill()


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """What `bench-runner sample-data` writes."""
    for module in ("PIL", "h5py", "soundfile"):
        pytest.importorskip(module)
    folder = tmp_path_factory.mktemp("samples")
    assert main(["sample-data", str(folder)]) == 0
    return folder


@pytest.fixture(scope="session")
def running_cluster():
    with started() as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster, monkeypatch):
    """The test cluster, with an empty queue and all of its nodes."""
    monkeypatch.setenv("SLURM_CONF", running_cluster.conf)
    yield running_cluster
    running_cluster.revive()
    running_cluster.run("scancel", "--user=root")
    running_cluster.wait_until_empty()


@pytest.fixture
def on_hub():
    """Skips unless a model can be downloaded from Hugging Face."""
    hub = pytest.importorskip("huggingface_hub")

    def check(repository):
        try:
            return Path(hub.hf_hub_download(repository, "model.safetensors"))
        except Exception as error:
            pytest.skip(f"cannot download {repository}: {error}")

    return check
