"""Scripts of several processes, with the real torch."""

import pytest

from bench_runner.scripts.running import Ending, ScriptError
from tests.scripts.counted import prepare, printed_by, running, write_script

TORCHRUN = ["torchrun", "--nproc-per-node=2", "--max-restarts=0", "--standalone", "--local-addr=127.0.0.1"]


@pytest.fixture(autouse=True)
def real_torch(monkeypatch):
    prepare(monkeypatch, is_torch_real=True)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def test_a_loaders_workers_report_nothing_even_if_they_call_modules():
    write_script("""
        model(0)  # which a spawned worker repeats

        def collate(items):
            return [model(item) for item in items]

        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                loader = torch.utils.data.DataLoader(
                    range(3), num_workers=1, collate_fn=collate, multiprocessing_context=method
                )
                print([model(batch) for batch in loader])
    """)
    with running() as run:
        assert run.stdout.read_text() == "[[0], [1], [2]]\n" * 2
    assert [result["calls"] for result in run.results] == [7]


def test_one_ranks_stop_ends_all_and_each_reports():
    write_script("""
        torch.distributed.init_process_group("gloo")
        try:
            while True:
                for _ in range(1 + torch.distributed.get_rank()):
                    model(0)
                torch.distributed.all_reduce(torch.ones(1))
        finally:
            open("saved", "w")
    """)
    with running(*TORCHRUN, "script.py", most_calls=9) as run:
        calls = {result["rank"]: result["calls"] for result in run.results}
    assert run.ending is Ending.STOPPED
    assert calls in ({"0": 4, "1": 9}, {"0": 5, "1": 9})
    assert not any(path.name == "saved" for path in run.written)


def test_the_rank_that_fails_first_shows_its_traceback():
    write_script("""
        torch.distributed.init_process_group("gloo")
        model(0)
        assert torch.distributed.get_rank() == 0, "the cause"
        torch.distributed.all_reduce(torch.ones(1))
    """)
    with pytest.raises(ScriptError) as caught:
        printed_by(*TORCHRUN, "script.py")
    assert 'script.py", line 4' in str(caught.value)
    assert str(caught.value).endswith("AssertionError: the cause")
