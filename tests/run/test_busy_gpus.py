import os
from types import SimpleNamespace

import pynvml
import pytest

from bench_runner.cli.main import main
from bench_runner.run import device_lock
from bench_runner.run.free_gpus import free_gpus, gpus_in_place_of_first
from bench_runner.store.rows import sweep_rows
from tests.fake_nvml import pretend, refuse
from tests.harness import QUICK, column, known

pytestmark = pytest.mark.xdist_group("shared_machine")

GIB = 2**30


def processes(by_card):
    return {"ComputeRunningProcesses": lambda card: [SimpleNamespace(pid=pid) for pid in by_card.get(card, ())]}


def used_gib(*by_card):
    def answer(card):
        return SimpleNamespace(total=8 * GIB, used=by_card[card] * GIB, free=(8 - by_card[card]) * GIB)

    return {"MemoryInfo": answer}


def modes(name):
    return {"ComputeMode": lambda card: getattr(pynvml, f"NVML_COMPUTEMODE_{name if card == 0 else 'DEFAULT'}")}


@pytest.fixture
def three_gpus(monkeypatch, tmp_path):
    monkeypatch.setattr(device_lock, "FOLDER", tmp_path)
    gpus = [{"device": f"cuda:{n}", "device_name": "A", "device_uuid": f"card-{n}"} for n in range(3)]

    def answering(answers):
        pretend(monkeypatch, "A,A,A", "0,1,2", **processes({}) | answers)
        return SimpleNamespace(gpus=gpus, gpu_count=3, is_granted=False)

    return answering


@pytest.mark.quick
@pytest.mark.parametrize(
    ("answers", "chosen", "said"),
    [
        (processes({1: [77]}), [0, 2], "cuda:1 is busy, and is left out: process 77 is using it"),
        (used_gib(7, 1, 0), [1, 2], "7.00 GiB of its memory are taken"),
        (modes("PROHIBITED"), [1, 2], "admits no process"),
        (processes({0: [os.getpid()]}), [0, 1, 2], None),
        (processes({0: [os.getpid()]}) | modes("EXCLUSIVE_PROCESS"), [1, 2], "is using it"),
        (used_gib(7, 4, 6), [1], "cuda:1 is busy, but too few others are free"),
        (dict.fromkeys(("ComputeRunningProcesses", "MemoryInfo", "ComputeMode"), refuse), [0, 1, 2], None),
    ],
)
def test_which_cards_are_left_out(three_gpus, answers, chosen, said):
    notes = []
    assert free_gpus(three_gpus(answers), notes.append) == chosen
    assert said in notes[0] if said else not notes


@pytest.mark.quick
def test_a_card_with_another_measurement_comes_last_and_is_not_left_out(three_gpus):
    devices = three_gpus(processes({0: [77]}))
    with device_lock.DeviceLock(devices.gpus[0]).held(pytest.fail):
        assert free_gpus(devices, pytest.fail) == [1, 2, 0]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("device", "ranks", "shown"), [("auto", 1, []), ("cuda", 2, [0, 2]), ("auto", 3, []), ("cuda:0", 2, [])]
)
def test_ranks_go_round_a_busy_card_unless_it_was_named(three_gpus, device, ranks, shown):
    configs = [SimpleNamespace(device=device, world_size=ranks)]
    assert gpus_in_place_of_first(three_gpus(processes({1: [77]})), configs, print) == shown


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [["-m", "batch_size=1,2"], ["tune", "--max-size=1", "precision=fp32", "optimize=default"]],
    ids=["sweep", "tune"],
)
def test_a_full_first_card_stops_nothing(monkeypatch, store, capfd, command):
    pretend(monkeypatch, "A,A", "0,1", **processes({0: [77]}))
    monkeypatch.setenv("PRETEND_FULL", "0")
    assert main([*command, *QUICK, *known("Scales"), "suite=inference", "device=auto"]) == 0
    rows = sweep_rows(store, store.latest_sweep())
    assert set(column(rows, "device_uuid")) == {"card-1"} and set(column(rows, "status")) == {"ok"}
    assert "cuda:0 is busy, and is left out" in capfd.readouterr().err
