"""The keys of `model=torchvision`."""

from bench_runner.models.spec import HubModel


class TorchvisionModel(HubModel):
    needs = ("torchvision",)
    implementation = "bench_runner.models.sources.torchvision.build:build"
    planning = "bench_runner.models.sources.torchvision.planning"
