import signal
from pathlib import Path

import pytest

from bench_runner.store.rows import sweep_rows
from tests.harness import QUICK, ROOT, column, is_running, wait_until, write

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("shared_machine")]

# It fails if another process is on its device, and goes on only once `together` devices have been in use.
MODEL = """
import fcntl, os, time
from pathlib import Path
import torch

def build(together):
    global lock
    lock = open(f"device-{os.environ.get('CARD', 'cpu')}", "w")
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    print(os.getpid(), file=lock, flush=True)
    while len(list(Path().glob("device-*"))) < together:
        time.sleep(0.02)
    time.sleep(0.1)
    return torch.nn.Linear(4, 4)
"""
SWEEP = ["-m", *QUICK, "model=custom", "model.target=net.py:build", "model.input=[batch,4]", "suite=inference"]


@pytest.fixture
def on_gpus(start):
    write("net.py", MODEL)

    def run(names, together, *words, **env):
        env = {"PYTHONPATH": f"{ROOT}/tests/pretend_gpus:{ROOT}", "PRETEND_GPUS": names, **env}
        return start(*SWEEP, "device=auto", f"+model.kwargs.together={together}", "timeout_s=60", *words, env=env)

    return run


def finished(command):
    out, err = command.communicate()
    assert command.returncode == 0, out + err
    return out + err


def test_each_visible_gpu_of_one_kind_gets_a_job_and_groups_stay_together(on_gpus, store):
    printed = finished(on_gpus("A,A,B,A", 2, "batch_size=1,2,3", "precision=fp32,bf16", CUDA_VISIBLE_DEVICES="3,2,1"))
    rows = sweep_rows(store, store.latest_sweep())
    assert {(row["device_uuid"], row["cuda_visible_devices"]) for row in rows} == {("card-3", "3"), ("card-1", "1")}
    assert column(rows, "device_uuid")[::2] == column(rows, "device_uuid")[1::2]
    assert "cuda:1 (B) is of another kind" in printed


def test_tables_and_advice_never_mix_kinds_of_gpu(on_gpus):
    printed = finished(on_gpus("A,B", 1, "device=cuda:0,cuda:1", "batch_size=1,2"))
    for name in "AB":
        assert f"\ncustom inference on {name}\n" in f"\n{printed}"
        assert printed.count(f"Recommendation for custom inference on {name}\n") == 1


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_two_commands_never_share_a_device(on_gpus, store, device):
    commands = [on_gpus("A", 1, f"device={device}", "batch_size=range(1,9)", "strict=true") for _ in range(2)]
    assert "which another measurement is using" in "".join(map(finished, commands))
    assert [column(sweep_rows(store, sweep), "status") for sweep in store.sweeps()] == [["ok"] * 8] * 2


def test_ctrl_c_stops_every_gpu_and_blames_no_experiment(on_gpus, store):
    command = on_gpus("A,A", 3, "batch_size=1,2,3")
    wait_until(lambda: len([path for path in Path().glob("device-*") if path.read_text()]) == 2)
    command.send_signal(signal.SIGINT)
    assert "Interrupted." in command.communicate(timeout=30)[1]
    assert column(sweep_rows(store, store.latest_sweep()), "status") == ["cancelled"] * 3
    assert not any(is_running(int(path.read_text())) for path in Path().glob("device-*"))
