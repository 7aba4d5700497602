"""The watcher in real processes, with its real sampler."""

import sys

import pytest

from bench_runner.profiling.profile import Phase
from bench_runner.profiling.summary import in_order, summarize
from bench_runner.profiling.watched import WatchedProcess
from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.running import Ending, RunOptions, run_script

SCRIPT = """\
import time
import torch

class Items(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.01)
            yield torch.ones(4)

torch.distributed.init_process_group("gloo")
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
for index, batch in enumerate(torch.utils.data.DataLoader(Items(), num_workers=1)):
    net(batch).sum().backward()
    time.sleep(0.03)
    if index == 11:
        break
"""


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    script = tmp_path_factory.mktemp("user") / "train.py"
    script.write_text(SCRIPT)
    words = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ScriptCommand.parse([*words, "--nproc-per-node=2", str(script)])
    options = RunOptions(agent="bench_runner.profiling.agent:ProfileAgent", seconds=120)
    with run_script(command, options, Listener()) as run:
        assert run.ending is Ending.FINISHED
        return in_order([WatchedProcess.model_validate(result) for result in run.results])


def test_each_rank_has_its_steps_and_the_users_lines(ranks):
    profile = summarize("train", True, ranks)
    assert [rank.rank for rank in profile.ranks] == [0, 1]
    assert [(module.name, module.calls, module.line) for module in profile.modules] == [("Linear", 12, 13)]
    assert (14, "time.sleep(0.03)") in [(line.line, line.code) for line in profile.lines]
    for rank in profile.ranks:
        assert {span.phase for span in rank.timeline} == {Phase.LOADER, Phase.FORWARD, Phase.BACKWARD}
    assert 7 in [stack.frames[0][1] for stack in ranks[0].worker_samples if stack.frames]
