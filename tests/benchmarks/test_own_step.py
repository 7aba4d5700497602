import pytest

from tests.harness import ROOT, VERIFIED, column, kept, needs
from tests.in_process import built
from tests.kept_models import notes

TRAIN = ["suite=train", "batch_size=8"]
GAN = [*kept("Gan", "pictures", "gan_step"), *TRAIN]


def test_a_gan_with_an_average_is_measured_and_verified(sweep):
    (cast,), (traced,) = (sweep(*GAN, setting, base=VERIFIED) for setting in ("precision=amp_bf16", "optimize=jit"))
    for row in (cast, traced):
        assert (row["verification"], row["optimizers"]) == ("passed", ["RMSprop", "Adam"]), row["error"]
        assert min(row["forward_s"], row["backward_s"], row["optimizer_s"]) > 0
    assert cast["relative_error"] > 1e-4 > traced["relative_error"]


def test_a_wrong_gradient_of_the_second_optimizer_is_a_mismatch(sweep):
    rows = sweep(*GAN, "+model.kwargs.flaw=1.0,1.5", "variants=[model.kwargs.flaw]", base=VERIFIED)
    assert column(rows, "status") == ["ok", "mismatch"] and "generator" in rows[1]["error"]


def test_fp16_needs_the_step_to_scale_its_loss(sweep):
    (scaled,), (unscaled,) = (
        sweep(*kept("mlp", "labelled", step), *TRAIN, "precision=amp_fp16", base=VERIFIED)
        for step in ("step_of_parts", "plain_step")
    )
    assert (scaled["verification"], scaled["optimizers"]) == ("passed", ["SGD"]), scaled["error"]
    assert unscaled["status"] == "unsupported" and "named scaler" in unscaled["error"]


def test_made_up_input_comes_with_a_target(sweep):
    made_up = ["model.input=[batch,4]", "model.task=classification", "model.num_classes=3"]
    (row,) = sweep(*kept("mlp", step="plain_step"), *made_up, *TRAIN, "suite.train.optimizer=torch.optim.Adagrad")
    assert (row["status"], row["optimizers"]) == ("ok", ["Adagrad"]), row["error"]


@pytest.mark.parametrize(("step", "message"), [("only_a_loss", "use model.loss"), ("diverges", "NaN or infinite")])
def test_a_step_that_does_not_train_gives_no_figure(sweep, step, message):
    (row,) = sweep(*kept("mlp", "labelled", step), *TRAIN)
    assert row["status"] != "ok" and message in row["error"]


def test_our_step_takes_any_optimizer(sweep):
    own = [f"suite.train.optimizer={ROOT}/tests/kept_models.py:Halves", "+suite.train.optimizer_kwargs.factor=0.25"]
    (row,) = sweep(*kept("mlp"), "model.input=[batch,4]", *TRAIN, *own, "suite.train.lr=0.3")
    assert row["status"] == "ok" and notes()[0] == {"lr": 0.3, "factor": 0.25}, row["error"]


@needs("lightning")
@pytest.mark.slow
def test_lightnings_step_gives_what_its_trainer_does(sweep, tmp_path):
    import lightning
    import torch

    from tests.kept_models import labelled
    from tests.lightning_models import Classifier

    (row,) = sweep(*kept("Classifier", "labelled", file="lightning_models.py"), *TRAIN)
    assert (row["own_step"], row["optimizers"]) == ("training_step", ["NAdam"]), row["error"]
    ours = notes()[:3]
    (tmp_path / "notes").unlink()
    module, batch = (torch.manual_seed(0) and make() for make in (Classifier, lambda: labelled(8)))
    with torch.enable_grad():
        lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True).fit(module, iter([batch] * 3))
    assert ours == [pytest.approx(one) for one in notes()]


@needs("lightning")
@pytest.mark.slow
def test_lightning_with_two_optimizers_is_verified(sweep):
    model = kept("Adversaries", "pictures", file="lightning_models.py")
    (row,) = sweep(*model, *TRAIN, "precision=amp_bf16", base=VERIFIED)
    assert (row["verification"], row["optimizers"]) == ("passed", ["SGD", "Adam"]), row["error"]


@needs("lightning")
@pytest.mark.slow
def test_a_lightning_module_can_be_traced_with_no_trainer():
    model = kept("Classifier", "labelled", file="lightning_models.py")
    assert len(built("inference", *model, "optimize=jit").sample(1)["step"]) == 1
