import os
import threading

import pytest

from bench_runner.run import device_lock

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("first", "second", "waits"),
    [({0}, {0, 1}, True), ({0, 1}, {1}, True), ({1, 2}, {0, 2}, True), ({0}, {0}, True), ({0, 2}, {1, 3}, False)],
)
def test_commands_take_turns_just_if_they_have_a_core_in_common(monkeypatch, tmp_path, first, second, waits):
    def lock_of(cores):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: cores, raising=False)
        return device_lock.DeviceLock({"device": "cpu"})

    monkeypatch.setattr(device_lock, "FOLDER", tmp_path)
    events = []
    has_answered = threading.Event()

    def happen(event):
        events.append(event)
        has_answered.set()

    def measure(lock):
        with lock.held(lambda _: happen("waits")):
            happen("measures")

    with lock_of(first).held(pytest.fail):
        other = threading.Thread(target=measure, args=[lock_of(second)])
        other.start()
        has_answered.wait()
        events.append("first ends")
    other.join()
    assert events == (["waits", "first ends", "measures"] if waits else ["measures", "first ends"])
