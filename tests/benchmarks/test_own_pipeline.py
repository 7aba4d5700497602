"""The user's own step with their loader, on several ranks, and with accumulation and checkpointing."""

from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from bench_runner.status import Unsupported
from tests import own_steps
from tests.harness import ROOT, VERIFIED, kept
from tests.in_process import built

FILE = f"{ROOT}/tests/own_steps.py"
MODEL = ["model=custom", f"model.target={FILE}:Net", "model.input=[batch,4]", "batch_size=8"]
DATA = ["data=custom", f"data.target={FILE}:Records", "data.shuffle=false", "data.workers=0"]
JOB = [*MODEL, *DATA, f"model.step={FILE}:whole_step"]
GAN = [*kept("Gan", "pictures", "gan_step"), "batch_size=8"]


@torch.enable_grad()
def plain_loop(steps):
    """Returns the model and the losses after that many steps of the user's own loop."""
    torch.manual_seed(0)
    model = own_steps.Net()
    step = own_steps.whole_step(model)
    batches = list(DataLoader(own_steps.Records(), batch_size=8))
    return model, [float(step(batch).detach()) for batch in batches[:steps]]


@pytest.mark.quick
@pytest.mark.parametrize(
    "setting", [[], ["data.prefetcher=true"], ["suite.pipeline.accumulate=3", "suite.pipeline.checkpointing=true"]]
)
def test_the_pipeline_trains_what_the_users_loop_does(setting):
    pipeline = built("pipeline", *JOB, *setting)  # which takes the first step
    with torch.enable_grad():
        seconds = pipeline.sample(3)
    pipeline.feed.stop()
    model, losses = plain_loop(4)
    torch.testing.assert_close(pipeline.model.bare_module.state_dict(), model.state_dict())
    assert pipeline.recent_loss() == pytest.approx(sum(losses[1:]) / 3)
    stages = ("data_wait", "transfer", "augment", "forward", "backward", "optimizer", "other")
    assert sum(seconds[stage][0] for stage in stages) == pytest.approx(seconds["step"][0])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("job", "cause"),
    [(GAN, "several backward passes"), ([*MODEL, *DATA, f"model.step={FILE}:steps_by_hand"], r"no backward\(\)")],
)
def test_a_step_that_cannot_be_accumulated_is_refused(job, cause):
    backward = torch.autograd.backward
    with pytest.raises(Unsupported, match=f"cannot be accumulated, since it .*{cause}"):
        built("pipeline", *job, "data.workers=0", "suite.pipeline.accumulate=2")
    assert torch.autograd.backward is backward


@pytest.mark.quick
def test_a_step_that_cannot_be_found_is_named():
    with pytest.raises(AttributeError, match=r"Net has no method whole_step.*file\.py:whole_step"):
        built("pipeline", *MODEL, "model.step=whole_step")


def test_two_ranks_that_accumulate_train_what_one_loop_does(sweep):
    settings = ["suite.pipeline.accumulate=2", "suite.pipeline.checkpointing=true"]
    (row,) = sweep(*JOB, "suite=pipeline", "world_size=2", "timing.warmup=4", *settings, base=VERIFIED)
    assert (row["status"], row["verification"]) == ("ok", "passed"), row["error"]
    assert Path("weights-2-0").read_text() == Path("weights-2-1").read_text()
    with torch.enable_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANK", "alone")
        patch.setenv("WORLD_SIZE", "1")
        plain_loop(4)
    shared, alone = ([*map(float, Path(name).read_text().split()[:8])] for name in ("weights-2-0", "weights-1-alone"))
    assert shared == pytest.approx(alone, rel=1e-4)


def test_ranks_exchange_for_two_optimizers_and_drifting_weights_give_no_figure(sweep):
    ranks = ["suite=pipeline", "world_size=2", "data.workers=0"]
    (gan,) = sweep(*GAN, *ranks)
    assert (gan["status"], gan["optimizers"]) == ("ok", ["RMSprop", "Adam"]), gan["error"]
    (by_hand,) = sweep(*MODEL, *DATA, f"model.step={FILE}:steps_by_hand", *ranks)
    assert by_hand["status"] != "ok" and "drifted apart" in by_hand["error"]
