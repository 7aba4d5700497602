"""Exports that run on the card."""

import pytest
import torch

from tests.exporting.folders import BRIEFLY, alone
from tests.gpu.overrides import ALONE, CONVNET, CUDA_PROVIDER, TENSORRT, own
from tests.harness import exported

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]


@pytest.mark.parametrize("mode", ["channels_last", "compile_reduce_overhead", TENSORRT, CUDA_PROVIDER])
def test_an_export_runs_alone_and_keeps_its_earlier_outputs(run, cli, mode):
    (row,) = run(*CONVNET, f"optimize={mode}", "precision=fp16", *ALONE)
    cli("export", row["signature"], "--out", "out", "--untrained", *BRIEFLY)
    alone("""
        net, plain, inputs = model.load(), original(), [torch.randn(size, 3, 64, 64) for size in (8, 8, 19)]
        for x, y in zip(inputs, list(map(net, inputs))):
            assert 1e-5 < error(y, plain(x.cuda())) < 1e-2
    """)


@pytest.mark.parametrize("mode", [TENSORRT, CUDA_PROVIDER])
def test_a_slice_at_any_address_is_taken(run, cli, mode):
    (row,) = run(
        *exported("Outlier", "[batch,64]", size=0), "batch_size=8", f"optimize={mode}", "precision=fp32_strict", *ALONE
    )
    cli("export", row["signature"], "--out", "out", "--untrained", *BRIEFLY)
    alone("""
        x = torch.randn(1 + 8 * 64, device="cuda")[1:].view(8, 64)
        assert error(model.load()(x), original()(x)) < 1e-4
    """)


def test_the_losses_of_a_cuda_graph_outlast_their_steps(run, cli):
    settings = ["model.loss=model", "model.labels=[batch]", "batch_size=4", "suite=train"]
    (row,) = run(*own("ReturnsItsLoss", "[batch,64]"), *settings, "optimize=compile_reduce_overhead", *ALONE)
    cli("export", row["signature"], "--out", "out", *BRIEFLY)
    alone("""
        net = original().train()
        step = model.wrap(net, torch.optim.SGD(net.parameters(), 0.1), lambda forward, x, y: forward(x, y))
        batch = torch.randn(4, 64, device="cuda"), torch.zeros(4, dtype=torch.long, device="cuda")
        losses = [(loss := step(*batch), float(loss)) for _ in range(6)]
        assert all(float(loss) == then for loss, then in losses) and losses[0][1] != losses[-1][1]
    """)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_it_runs_on_the_card_that_it_was_measured_on(run, cli):
    (row,) = run(*CONVNET, "device=cuda:1", "optimize=channels_last", *ALONE)
    cli("export", row["signature"], "--out", "out", "--untrained", *BRIEFLY)
    alone('assert model.load()(torch.randn(8, 3, 64, 64)).device == torch.device("cuda:1")')
