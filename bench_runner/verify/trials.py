"""The requests of verification. Each builds the model afresh, and files in one folder carry what the next needs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from bench_runner.benchmarks.benchmark import Benchmark, Preparation
from bench_runner.models.state import held_tensors, load_tensors, save_state
from bench_runner.protocol import HandOver, LayerSensitivity, OutputComparison, Trial
from bench_runner.status import Unsupported
from bench_runner.verify.checks.comparing import compare_outputs
from bench_runner.verify.checks.randomness import compare_draws
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs, on_host
from bench_runner.verify.checks.weights import jitter, own_generator
from bench_runner.verify.sharing import SavedWeights, fitting_weights, keep_common_layers
from bench_runner.verify.weight_search import survey


@dataclass(frozen=True)
class CheckRequests:
    build: Callable[[Preparation], Benchmark]
    folder: Path
    trial: Trial = "usual"

    def layer_sensitivity(self, tolerance: float, may_amplify: bool, may_change: bool) -> LayerSensitivity:
        modules: list[nn.Module] = []
        benchmark = self.build(modules.append)
        self._load_weights(modules[0])
        found = survey(modules[0], benchmark.call_on_example, tolerance, may_amplify, may_change)
        (self.folder / "weights.pt").rename(self.folder / "own-weights.pt")
        self._save_weights(modules[0])
        return found

    survey = layer_sensitivity

    def reference(self, is_rounded: bool) -> None:
        has_weights = (self.folder / "weights.pt").exists()
        benchmark = self.build(self._load_weights if has_weights else self._save_weights)
        record, taken = benchmark.record_draws() if self.trial == "dropout" else benchmark.record(seed=0), {}
        for name, inputs in benchmark.awkward_inputs(is_rounded).items() if self.trial == "awkward" else ():
            restore = save_state(benchmark.eager_module or nn.Module())
            with suppress(Exception):
                if not (one := benchmark.record_on(inputs, seed=0)).has_nan():
                    record.awkward[name], taken[name] = one, tuple(map(on_host, inputs))
            if name not in taken:  # The other side will not make this call.
                restore()
        torch.save((record, taken), self.folder / "reference.pt")

    def check(self, jitter_share: float, seed: int) -> OutputComparison:
        def prepare(module: nn.Module) -> None:
            self._load_weights(module)
            if jitter_share:
                jitter(list(module.parameters()), jitter_share, own_generator(seed))

        return self._compare(prepare, 0 if jitter_share else seed)

    def check_variant(self, shares_weights: bool) -> OutputComparison:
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

    def _compare(self, prepare: Preparation, seed: int, common: set[str] | None = None) -> OutputComparison:
        reference, awkward = torch.load(self.folder / "reference.pt", mmap=True, weights_only=False)
        # Or compiled code would draw other numbers than eager code does from the same seed.
        torch._inductor.config.fallback_random = reference.draws_random_numbers or self.trial == "dropout"
        benchmark = self.build(prepare)
        if self.trial == "dropout":
            return {"findings": {}, "columns": {}, "randomness": compare_draws(benchmark.record_draws(), reference)}
        ours = benchmark.record(seed)
        for name, inputs in awkward.items():
            try:
                ours.awkward[name] = benchmark.record_on(inputs, seed)
            except Exception as error:
                print(f"On {name}: {error!r}")
                is_ours_to_raise = isinstance(error, Unsupported) and not benchmark.may_refuse
                if is_ours_to_raise or isinstance(error, MemoryError | torch.OutOfMemoryError | ImportError):
                    raise
                if not benchmark.may_refuse:
                    ours.awkward[name] = RecordedOutputs()
        if common is not None:
            keep_common_layers(ours, reference, common)
        compared = compare_outputs(ours, reference, benchmark.config.model.task_name, bool(benchmark.sample_set))
        compared["columns"] |= {"verified_items": benchmark.verified_items} if benchmark.verified_items else {}
        compared["has_dropout"] = ours.has_dropout or reference.has_dropout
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
