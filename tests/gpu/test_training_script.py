"""A training script on the card: each change that run.py can make, and the whole search."""

import json
import sys
from pathlib import Path

import pytest
import torch

from bench_runner.portable.train_setting import LoaderSetting, TrainSetting
from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand
from bench_runner.tuning.training.candidates import may_redraw, rounding_of
from bench_runner.tuning.training.plan import TrainingLimits
from bench_runner.tuning.training.runs import Replica, ScriptRunner
from bench_runner.tuning.training.session import TrainingSession
from bench_runner.verify.curves.judging import JITTER, REPLICAS, judge_curves
from tests.harness import write

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]
SCRIPT = """
import sys, torch
from torch import nn

torch.manual_seed(0)
blocks = [nn.Sequential(nn.Conv2d(128, 128, 3, padding=1), nn.GroupNorm(8, 128), nn.ReLU()) for _ in range(6)]
head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(128, 3)]
net = nn.Sequential(nn.Conv2d(3, 128, 3), *blocks, *head)
optimizer = torch.optim.AdamW(net.cuda().parameters(), lr=3e-4)
loader = torch.utils.data.DataLoader(torch.randn(512, 3, 64, 64) + torch.randn(512, 3, 1, 1), 64, shuffle=True)
for epoch in range(int(sys.argv[1])):
    for x in loader:
        x = x.cuda()
        optimizer.zero_grad()
        nn.functional.mse_loss(net(x), x.mean((2, 3))).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
"""


def test_fp16_and_the_ways_to_save_memory_learn_the_same(record_property):
    command = ScriptCommand.parse([sys.executable, str(write("train.py", SCRIPT)), "6"])
    session = TrainingSession(ScriptRunner(command, Path.cwd(), Listener()), TrainingLimits())
    loaders = dict.fromkeys(session.facts.loaders, LoaderSetting(pin_memory=True))
    setting = TrainSetting(
        autocast="fp16", channels_last=True, optimizer="fused", checkpointing=1.0, accumulate=4, loaders=loaders
    )
    run = session.tuned(setting, 48)
    rounding = rounding_of(setting, session.facts)
    replicas = [
        session.replica(Replica(jitter=JITTER[rounding], seed=seed, redraws=may_redraw(setting, session.facts)), 48)
        for seed in range(1, REPLICAS + 1)
    ]
    curve = judge_curves(run.training, session.baseline.training, [replica.training for replica in replicas], rounding)
    record_property("curve", {"deviation": curve.deviation, "spread": curve.spread})
    assert (run.left_out, curve.problem) == ([], None)
    assert run.peak_memory_bytes < session.baseline.peak_memory_bytes / 2


def test_tune_finds_mixed_precision(cli, record_property):
    write("train.py", SCRIPT)
    words = ["suite=train", "--budget", "5min", "--out", "fast", "--format", "json"]
    answer = json.loads(cli("tune", *words, "--", sys.executable, "train.py", "100000").out)
    record_property("answer", {key: answer[key] for key in ("changes", "script", "trials")})
    assert answer["setting"]["autocast"] and answer["script"]["speedup"] > 1.1
