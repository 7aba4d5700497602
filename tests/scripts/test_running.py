"""A script's run, with a stand-in for torch: what the script sees, how it is stopped, and what the user is told."""

import json
import os
import signal
import subprocess
import sys
import time
import venv
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from bench_runner.core.errors import BenchError
from bench_runner.run.workers.process_tree import is_running
from bench_runner.scripts import streams, supervision
from bench_runner.scripts.boot.stacks import PACKAGE_FOLDER
from bench_runner.scripts.failures import without_our_frames
from bench_runner.scripts.running import Ending, ScriptError
from bench_runner.scripts.supervision import Limits
from tests.harness import ROOT
from tests.scripts.counted import Notes, prepare, printed_by, running, write, write_script


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    prepare(monkeypatch)


@pytest.fixture
def limit(monkeypatch):
    """Shortens some of the supervisor's limits."""
    usual = Limits.for_run(60, None)
    monkeypatch.setattr(supervision, "_LOOK_S", 0.2)
    return lambda **changes: monkeypatch.setattr(Limits, "for_run", lambda *_: replace(usual, **changes))


@contextmanager
def standard_input(descriptor):
    saved = os.dup(0)
    os.dup2(descriptor, 0)
    try:
        yield
    finally:
        os.dup2(saved, 0)
        os.close(saved)
        os.close(descriptor)


def failure(*words, **options):
    with pytest.raises(ScriptError) as caught:
        printed_by(*words, **options)
    return str(caught.value)


def processes_in(folder):
    found = psutil.process_iter(["cwd", "cmdline"])
    return [
        process for process in found if process.info["cwd"] == str(folder) and "script.py" in process.info["cmdline"]
    ]


def test_the_script_sees_what_it_sees_without_us():
    write("library/sitecustomize.py", "MARK = 'mine'")
    write(
        "script.py",
        """
        import json, os, sys, threading, sitecustomize
        is_early = "torch" in sys.modules or "numpy" in sys.modules
        import torch
        torch.nn.Identity()()
        loaders = [type(torch.__loader__).__name__, type(torch.__spec__.loader).__name__]
        seen = [sys.path, sys.argv, __name__, __file__, os.environ["PYTHONPATH"], sitecustomize.MARK, is_early]
        print(json.dumps([*seen, loaders, threading.active_count()]))
        """,
    )
    words = ["python", "-u", "script.py", "a b", "--c"]
    assert json.loads(printed_by(*words)) == json.loads(subprocess.check_output(words))


def test_the_run_lasts_from_before_the_first_line_until_after_the_last():
    write_script("print(time.monotonic()); model(); time.sleep(0.1); print(time.monotonic())")
    with running() as run:
        ended_s = time.monotonic()
        first_s, last_s = map(float, run.stdout.read_text().split())
    (result,) = run.results
    assert run.ending is Ending.FINISHED
    assert result["calls"] == 1
    assert result["launched_s"] < first_s < last_s < result["launched_s"] + run.wall_s < ended_s
    assert not run.folder.parent.exists()


def test_another_environment_gets_our_package_but_not_its_dependencies():
    venv.create("other", symlinks=True)
    write_script("import importlib.util; model(); print(sys.prefix, importlib.util.find_spec('psutil'))")
    assert printed_by("other/bin/python", "script.py").split() == [str(Path("other").absolute()), "None"]


def test_children_report_whatever_environment_they_are_given():
    write("child.py", "import torch; torch.nn.Identity()()")
    write_script("""
        import subprocess
        subprocess.run([sys.executable, "child.py"], env={"PYTHONPATH": "library"}, check=True)
        os.environ["PYTHONPATH"] = "library"
        assert os.system("python child.py") == 0
        os.execve(sys.executable, [sys.executable, "child.py"], dict(os.environ))
    """)
    with running() as run:
        assert [result["calls"] for result in run.results] == [1, 1, 1]


@pytest.mark.parametrize(
    "words",
    [
        ["sh", "-c", "PYTHONPATH=library python script.py"],
        ["bash", "-c", f"PATH={Path(sys.executable).parent}:$PATH; PYTHONPATH=library python script.py"],
        ["env", "PYTHONPATH=library", "python", "-m", "script"],
    ],
    ids=["sh", "bash after activating", "env"],
)
def test_a_command_may_replace_the_python_path(words):
    write_script("model(); print(os.environ['PYTHONPATH'])")
    assert printed_by(*words) == "library\n"


def test_a_seed_repeats_every_draw():
    write_script("import random, numpy; model(); print(random.random(), numpy.random.rand(), hash('a'))")
    printed = printed_by(seed=7)
    assert printed.startswith("torch's seed is 7\n0.32383276483316237 0.07630828937395717 ")
    assert printed_by(seed=7) == printed


def test_forked_workers_report_only_their_own_calls_even_if_a_pool_terminates_them():
    write_script("""
        import multiprocessing
        forking = multiprocessing.get_context("fork")
        called = forking.Event()

        def work(count, then_s):
            for _ in range(count):
                model()
            if then_s:
                called.set()
                time.sleep(then_s)

        model()
        rank = forking.Process(target=work, args=(2, 0))
        rank.start()
        rank.join()
        with forking.Pool(2) as pool:
            pool.apply_async(work, (3, 600))
            called.wait()
    """)
    with running() as run:
        assert sorted(result["calls"] for result in run.results) == [1, 2, 3]


HANDLERS = """
import atexit, signal, subprocess, threading
from multiprocessing import shared_memory
say = lambda *_: os.write(1, b"went on\\n")
atexit.register(say)
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
    signal.signal(number, say)
memory = shared_memory.SharedMemory(create=True, size=1)
daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
print(memory.name, daemon.pid)
try:
    while True:
        model()
except BaseException:
    say()
finally:
    say()
"""


def test_a_stopped_script_runs_no_handler_and_leaves_nothing():
    write_script(HANDLERS)
    write("run.sh", "trap 'echo went on' EXIT\npython script.py\necho went on")
    with running("bash", "run.sh", most_calls=3) as run:
        memory, daemon = run.stdout.read_text().split()
    assert run.ending is Ending.STOPPED
    assert run.results[0]["calls"] == 3
    assert not psutil.pid_exists(int(daemon))
    assert not Path("/dev/shm", memory).exists()


def test_a_forced_stop_holds_every_thread_while_the_agent_reports(limit):
    limit(running_s=0.1)
    write_script("""
        import counter, threading

        def save():
            while not counter.is_reporting: time.sleep(0.01)
            open("saved", "w")

        threading.Thread(target=save).start()
        model()
        while not counter.is_reporting: time.sleep(0.01)
        os.write(1, b"went on")
    """)
    listener = Notes()
    with running(listener=listener, finish_s=0.3) as run:
        assert run.stdout.read_text() == ""
    assert run.ending is Ending.STOPPED
    assert run.results[0]["calls"] == 1
    assert run.written == {}
    assert "script.py:10" in listener.notes[0]


def test_native_code_that_keeps_the_gil_is_named_and_killed(limit):
    limit(running_s=0.5, native_s=0.1)
    write_script("import ctypes\nmodel(); ctypes.PyDLL(None).system(b'sleep 600')")
    assert f"native code at {Path.cwd()}/script.py:3" in failure()
    assert not processes_in(Path.cwd())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_when_bench_runner_is_ended(number, tmp_path):
    write_script("""
        import subprocess
        model()
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        time.sleep(600)
    """)
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    code = f"import sys; sys.path[:0] = [{str(ROOT)!r}]; from tests.scripts.counted import *; printed_by()"
    environment = os.environ | {"TMPDIR": str(scratch), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    with psutil.Popen([sys.executable, "-c", code], env=environment, start_new_session=True) as supervisor:
        while not any(child.info["name"] == "sleep" for child in children_of(supervisor)):
            assert supervisor.poll() is None
            time.sleep(0.1)
        tree = supervisor.children(recursive=True)
        os.killpg(supervisor.pid, number)
    deadline_s = time.monotonic() + 60
    while any(map(is_running, tree)) and time.monotonic() < deadline_s:
        time.sleep(0.05)
    assert not any(map(is_running, tree))
    assert list(scratch.iterdir()) == []


def children_of(process):
    pids = {child.pid for child in process.children(recursive=True)}
    return [child for child in psutil.process_iter(["name"]) if child.pid in pids]


@pytest.mark.parametrize(
    ("body", "words", "expected"),
    [
        ("model()\n1 / 0", [], 'script.py", line 3, in <module>\n    1 / 0'),
        ("model()\n1 / 0", ["sh", "-c", "python script.py 2>&1 | cat"], "ZeroDivisionError"),
        ("import argparse; argparse.ArgumentParser().parse_args(['--what'])", [], "unrecognized arguments: --what"),
        ("os.system('python -c 1/0 2>&-'); sys.exit('the cause')", [], "exit code 1.\nthe cause"),
        ("model(); os.kill(os.getpid(), 9)", [], "SIGKILL"),
        ("", [], "called no module"),
        ("", ["python", "-c", "pass"], "never imported torch"),
        ("\ninput('name?')", [], "waits for input at {script}:2"),
        ("model()\nbreakpoint()\nmodel()", [], "waits for input at {script}:"),
        ("for line in sys.stdin: model()", [], "waits for input at {script}:2"),
        ("open('/dev/tty')", [], "waits for input from the terminal"),
    ],
)
def test_a_run_of_no_use_says_why(body, words, expected):
    script = write_script(body)
    with standard_input(os.open(os.devnull, os.O_RDONLY)):
        message = failure(*words)
    assert expected.format(script=script) in message
    assert PACKAGE_FOLDER not in message


def test_a_fault_of_the_agent_is_not_the_scripts():
    write_script("model()")
    with pytest.raises(BenchError, match="the agent's own fault") as caught:
        printed_by(is_faulty=True)
    assert not isinstance(caught.value, ScriptError)


@pytest.mark.quick
def test_our_frames_are_left_out_of_a_ranks_traceback():
    theirs = ['[rank1]:   File "/home/train.py", line 9, in <module>', "[rank1]:     model(x)", "[rank1]: KeyError"]
    ours = [f'[rank1]:   File "{PACKAGE_FOLDER}a.py", line 1, in call', "[rank1]:     go()", "[rank1]:     ^^^^"]
    assert without_our_frames("\n".join([*theirs[:2], *ours, *ours, theirs[2]])) == "\n".join(theirs)


@pytest.mark.parametrize("changes", [{"startup_s": 1.5}, {"idle_s": 0.5}])
def test_a_script_that_never_gets_to_a_module_is_told_where_it_is(limit, changes):
    limit(**changes)
    script = write_script("import threading\nthreading.Event().wait()")
    message = failure()
    assert f"at {script}:3 (in " in message
    assert "--seconds" in message


@pytest.mark.parametrize("open_ends", [os.openpty, lambda: os.pipe()[::-1]], ids=["terminal", "silent pipe"])
def test_input_that_does_not_come_is_not_waited_for(limit, open_ends):
    limit(input_s=0, piped_input_s=0)
    script = write_script("model()\nimport getpass\ngetpass.getpass()")
    far_end, near_end = open_ends()
    with standard_input(near_end):
        assert f"waits for input at {script}:4" in failure()
    os.close(far_end)


@pytest.mark.parametrize("is_piped", [False, True])
def test_each_run_reads_the_same_input(is_piped):
    write_script("model(); print(sum(map(int, sys.stdin)))")
    numbers = write("numbers", "".join(f"{number}\n" for number in range(300_000)))
    with subprocess.Popen(["cat", numbers], stdout=subprocess.PIPE) as cat, numbers.open() as file:
        source = cat.stdout if is_piped else file
        with standard_input(os.dup(source.fileno())):
            assert [int(printed_by()), int(printed_by())] == [sum(range(300_000))] * 2


def test_output_is_bounded_and_never_ours(monkeypatch, capfd):
    monkeypatch.setattr(streams, "HEAD_BYTES", 1000)
    write_script("model(); print('first', 'x' * 5_000_000, 'last'); print('warning', file=sys.stderr)")
    printed = printed_by()
    assert printed.startswith("first x")
    assert printed.endswith("x last\n")
    assert len(printed) < 2 * streams.TAIL_BYTES
    assert capfd.readouterr() == ("", "")
