"""The keys of `model=timm`."""

from bench_runner.models.spec import HubModel


class TimmModel(HubModel):
    needs = ("timm",)
    implementation = "bench_runner.models.sources.timm.build:build"
    planning = "bench_runner.models.sources.timm.planning"
