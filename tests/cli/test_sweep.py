import json
import os
import pty
import re
import signal
from contextlib import suppress
from pathlib import Path

import pandas
import pytest
import yaml

from tests.harness import QUICK, convnet, hanging_pids, is_running, known, wait_until

INFERENCE = [*QUICK, "suite=inference"]
HANGS_AT_FOURTH = [*INFERENCE, *known("Misbehaves", how="hang", at_batch=4, unless="fixed"), "batch_size=range(1,7)"]


def results():
    return pandas.read_parquet("outputs/results.parquet")


def test_one_command_gives_a_table_and_parquet(cli):
    out, err = cli("-m", *QUICK, *convnet(), "batch_size=2,3", "timing.processes=2", "name=first")
    table = results()
    assert list(zip(table.batch_size, table.benchmark, table.status, strict=True)) == [
        (batch, benchmark, "ok") for batch in (2, 3) for benchmark in ("inference", "train")
    ]
    assert ((table.time_low_s <= table.time_s) & (table.time_s <= table.time_high_s)).all()
    assert table.throughput.tolist() == pytest.approx((table.batch_size / table.time_s).tolist())
    assert str(table.started_at.dtype).endswith("UTC]") and table.peak_memory_bytes.dtype == "int64"
    assert json.loads(table.config[0])["batch_size"] == 2 and table.input_shape[0] == "[2,3,8,8]"

    samples = pandas.read_parquet("outputs/samples.parquet")
    medians = samples[samples.stage == "step"].groupby(["run_id", "benchmark"]).time_s.median()
    assert medians.tolist() == table.time_s.tolist()
    assert len(samples) == 2 * 4 * 5 and set(samples.process) == {0, 1}

    assert all(signature in out for signature in table.signature) and "[1/4" not in out
    assert re.search(r"\[1/4, \d:\d\d left\]", err) and "\x1b" not in err
    assert "finished, 4/4 done" in cli("status", "first").out
    assert re.search(r"first +\w+ +finished", cli("list").out)
    assert [row["time_s"] for row in json.loads(cli("show", "--format", "json").out)] == table.time_s.tolist()


def test_repeating_a_command_measures_again(cli):
    for _ in range(2):
        cli(*INFERENCE, *known("Scales"))
    table = results()
    assert (table.signature.nunique(), table.run_id.nunique()) == (1, 2)
    assert len(json.loads(cli("show", table.signature[0][:5], "--format", "json").out)) == 2


def test_each_error_is_shown_as_it_happens_with_its_own_log(cli):
    err = cli("-m", *INFERENCE, *known("Misbehaves", how="own_error"), "batch_size=1,2,3", code=1).err
    shown = re.findall(r"\[(\d)/3.*error: (\w+).*bug number (\d).*\n  log: (.*)", err)
    assert [entry[:3] for entry in shown] == [("1", "KeyError", "1"), ("2", "OSError", "2"), ("3", "ValueError", "3")]
    assert "Traceback" not in err
    for (_, _, number, log), signature in zip(shown, results().signature, strict=True):
        text = Path(log).read_text()
        assert "Traceback" in text and re.findall(r"fail at batch (\d)", text) == [number]
        assert text in cli("logs", signature).out


def test_fail_fast_cancels_the_rest_and_retry_completes_them(cli):
    model = known("Misbehaves", how="own_error", unless="fixed")
    cli("-m", *INFERENCE, *model, "batch_size=range(1,21)", "fail_fast=true", code=1)
    assert results().status.tolist() == ["error"] + ["cancelled"] * 19
    Path("fixed").touch()
    cli("resume", code=1)
    assert results().status.tolist() == ["error"] + ["ok"] * 19
    cli("resume", "--retry")
    assert results().status.tolist() == ["ok"] * 20


def test_out_of_memory_is_an_answer_unless_strict(cli):
    command = [*INFERENCE, *known("Misbehaves", how="oom")]
    assert "oom" in cli(*command).out
    cli(*command, "strict=true", code=1)


def test_a_killed_supervisor_leaves_no_worker_and_resume_runs_the_rest(cli, start, tmp_path):
    (tmp_path / "tmp").mkdir()
    supervisor = start("-m", *HANGS_AT_FOURTH, env={"TMPDIR": str(tmp_path / "tmp")})
    pids = hanging_pids()
    assert "running, 3/6 done" in cli("status").out
    assert "still running" in cli("resume", code=2).err
    supervisor.kill()
    wait_until(lambda: not any(map(is_running, pids)) and not list(tmp_path.glob("tmp/bench-runner-*")))
    assert "stopped, 3/6 done: 3 ok, 3 cancelled" in cli("status").out
    cli("show")
    before = results()
    assert before.status.tolist() == ["ok"] * 3 + ["cancelled"] * 3

    Path("fixed").touch()
    assert "3 benchmarks to run" in cli("resume").err
    after = results()
    assert after.batch_size.tolist() == [1, 2, 3, 4, 5, 6] and after.status.eq("ok").all()
    assert after.time_s[:3].tolist() == before.time_s[:3].tolist()
    assert "to run" not in cli("resume").err


@pytest.mark.parametrize("how", ["ctrl-c", "cancel"])
def test_an_interruption_keeps_what_is_done(cli, start, how):
    supervisor = start("-m", *HANGS_AT_FOURTH)
    pids = hanging_pids()
    if how == "cancel":
        assert "was cancelled" in cli("cancel").out
    else:
        supervisor.send_signal(signal.SIGINT)
    out, err = supervisor.communicate(timeout=60)
    assert supervisor.returncode == 1 and "bench-runner resume" in err and "Traceback" not in err
    assert results().status.tolist() == ["ok"] * 3 + ["cancelled"] * 3 and results().signature[0] in out
    assert not any(map(is_running, pids))


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_the_time_left(start):
    screen_end, terminal = pty.openpty()
    command = ["-m", *INFERENCE, *known("Sleeps", seconds=0.3), "batch_size=1,2"]
    process = start(*command, stderr=terminal, env={"TERM": "xterm", "COLUMNS": "100"})
    os.close(terminal)
    screen = b""
    with suppress(OSError):
        while chunk := os.read(screen_end, 4096):
            screen += chunk
    os.close(screen_end)
    assert process.wait() == 0
    assert re.search(r"━.*1/2 +\d:\d\d +\d:\d\d left", screen.decode())


def test_cfg_and_info_run_nothing(cli):
    assert yaml.safe_load(cli("model=waveunet", "model.width=3", "--cfg", "job").out)["model"]["width"] == 3
    assert "model/segnet" in cli("model=segnet", "--info", "defaults").out
    assert not Path("outputs").exists()
