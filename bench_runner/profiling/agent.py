"""The watcher with all its observers, as `profile` puts it into a script."""

from bench_runner.profiling.findings.observer import FindingsObserver
from bench_runner.profiling.inside.watcher import Watcher
from bench_runner.profiling.layers.observer import LayerObserver
from bench_runner.scripts.agent import AgentContext


class ProfileAgent(Watcher):
    def __init__(self, context: AgentContext) -> None:
        super().__init__(context, {"layers": LayerObserver(), "findings": FindingsObserver()})
