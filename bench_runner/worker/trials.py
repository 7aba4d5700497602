"""The requests of verification. Each builds the model afresh, and files in one folder carry what the next needs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from bench_runner.benchmarks.benchmark import Benchmark, Preparation
from bench_runner.models.checking.sharing import SavedWeights, fitting_weights, keep_common_layers
from bench_runner.models.checking.survey import survey
from bench_runner.models.checking.transcript import Transcript, compare_transcripts
from bench_runner.models.checking.weights import jitter, own_generator
from bench_runner.models.state import held_tensors, load_tensors
from bench_runner.protocol import Compared, HandOver, Seen


@dataclass(frozen=True)
class Trials:
    build: Callable[[Preparation], Benchmark]
    folder: Path

    def survey(self, tolerance: float, may_amplify: bool, may_change: bool) -> Seen:
        modules: list[nn.Module] = []
        benchmark = self.build(modules.append)
        self._load_weights(modules[0])
        found = survey(modules[0], benchmark.call_on_example, tolerance, may_amplify, may_change)
        (self.folder / "weights.pt").rename(self.folder / "own-weights.pt")
        self._save_weights(modules[0])
        return found

    def reference(self) -> None:
        has_weights = (self.folder / "weights.pt").exists()
        record = self.build(self._load_weights if has_weights else self._save_weights).record(seed=0)
        torch.save(vars(record), self.folder / "reference.pt")

    def check(self, jitter_share: float, seed: int) -> Compared:
        def prepare(module: nn.Module) -> None:
            self._load_weights(module)
            if jitter_share:
                jitter(list(module.parameters()), jitter_share, own_generator(seed))

        return self._compare(prepare, 0 if jitter_share else seed)

    def check_variant(self, shares_weights: bool) -> Compared:
        overlaps, common = [], set[str]()

        def prepare(module: nn.Module) -> None:
            saved, own = self._saved("weights.pt"), self.folder / "own-weights.pt"
            fitting, overlap = fitting_weights(module, saved, self._saved(own.name) if own.exists() else saved)
            overlaps.append(overlap)
            common.update(fitting)
            load_tensors(module, fitting if shares_weights else {})

        return self._compare(prepare, 0, common) | {"overlap": overlaps[0]}

    def with_shared_weights(self, then: Preparation, order: HandOver) -> Benchmark:
        """One side of an export, with the weights that verification would give it."""

        def prepare(module: nn.Module) -> None:
            if order["side"] == "reference":
                self._save_weights(module)
            elif order["side"] == "baseline" or not order["is_other_model"]:
                self._load_weights(module)
            elif order["shares_weights"]:
                load_tensors(module, fitting_weights(module, saved := self._saved("weights.pt"), saved)[0])
            then(module)

        return self.build(prepare)

    def _compare(self, prepare: Preparation, seed: int, common: set[str] | None = None) -> Compared:
        reference = Transcript(**torch.load(self.folder / "reference.pt", mmap=True))
        # Or compiled code would draw other numbers than eager code does from the same seed.
        torch._inductor.config.fallback_random = reference.draws_random_numbers
        benchmark = self.build(prepare)
        ours = benchmark.record(seed)
        if common is not None:
            keep_common_layers(ours, reference, common)
        compared = compare_transcripts(ours, reference, benchmark.config.model.task_name, bool(benchmark.sample_set))
        compared["columns"] |= {"verified_items": benchmark.verified_items} if benchmark.verified_items else {}
        return compared

    def _save_weights(self, module: nn.Module) -> None:
        tensors = {name: tensor.detach().cpu() for name, tensor in held_tensors(module).items() if not tensor.is_meta}
        parameters = list(dict(module.named_parameters()))
        torch.save(SavedWeights(tensors, parameters), self.folder / "weights.pt")

    def _load_weights(self, module: nn.Module) -> None:
        load_tensors(module, self._saved("weights.pt").tensors)

    def _saved(self, name: str) -> SavedWeights:
        saved: SavedWeights = torch.load(self.folder / name, mmap=True, weights_only=False)
        return saved
