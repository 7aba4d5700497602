"""The requests of verification. Each builds the model afresh, and files in one folder carry what the next needs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from bench_runner.benchmarks.benchmark import Benchmark, Preparation
from bench_runner.models.checking.survey import survey
from bench_runner.models.checking.transcript import Transcript, compare_transcripts
from bench_runner.models.checking.weights import jitter, own_generator
from bench_runner.models.state import held_tensors, load_tensors
from bench_runner.protocol import Compared, Seen


@dataclass(frozen=True)
class Trials:
    build: Callable[[Preparation], Benchmark]
    folder: Path

    def survey(self, tolerance: float, may_amplify: bool) -> Seen:
        modules: list[nn.Module] = []
        benchmark = self.build(modules.append)
        self._load_weights(modules[0])
        found = survey(modules[0], benchmark.call_on_example, tolerance, may_amplify)
        self._save_weights(modules[0])
        return found

    def reference(self) -> None:
        has_weights = (self.folder / "weights.pt").exists()
        record = self.build(self._load_weights if has_weights else self._save_weights).record(seed=0)
        torch.save(vars(record), self.folder / "reference.pt")

    def check(self, jitter_share: float, seed: int) -> Compared:
        reference = Transcript(**torch.load(self.folder / "reference.pt", mmap=True))

        def prepare(module: nn.Module) -> None:
            self._load_weights(module)
            if jitter_share:
                jitter(list(module.parameters()), jitter_share, own_generator(seed))

        # Or compiled code would draw other numbers than eager code does from the same seed.
        torch._inductor.config.fallback_random = reference.draws_random_numbers
        benchmark = self.build(prepare)
        ours = benchmark.record(0 if jitter_share else seed)
        return compare_transcripts(ours, reference, benchmark.config.model.task_name)

    def _save_weights(self, module: nn.Module) -> None:
        tensors = {name: tensor.detach().cpu() for name, tensor in held_tensors(module).items() if not tensor.is_meta}
        torch.save(tensors, self.folder / "weights.pt")

    def _load_weights(self, module: nn.Module) -> None:
        load_tensors(module, torch.load(self.folder / "weights.pt", mmap=True, weights_only=False))
