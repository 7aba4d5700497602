"""Serves verification's requests in a worker.

Each request builds the model afresh, and files in one folder carry what the next one needs.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn

from bench_runner.backends.workload import Inputs, Workload
from bench_runner.benchmarks.benchmark import Benchmark, WeightLoader
from bench_runner.models.state import held_tensors, load_tensors, save_state, seed_everything, state_kept
from bench_runner.protocol import ExportOrder, LayerSensitivity, OutputComparison, Overlap, TrainingOrder, Trial
from bench_runner.status import Unsupported
from bench_runner.verify import weight_search
from bench_runner.verify.checks.comparing import compare_outputs
from bench_runner.verify.checks.layer_outputs import LayerOutputs, WithLayerOutputs, layer_errors
from bench_runner.verify.checks.randomness import compare_draws
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs, on_host
from bench_runner.verify.checks.weights import check_generator, jitter
from bench_runner.verify.curves.curves import TrainingRun
from bench_runner.verify.curves.log import jitter_weights
from bench_runner.verify.curves.training import train_with_curves
from bench_runner.verify.sharing import SavedWeights, fitting_weights, keep_common_layers

_WEIGHTS = "weights.pt"  # that both sides take
_ORIGINAL_WEIGHTS = "original-weights.pt"  # the model's own, once synthetic ones may have taken their place
_REFERENCE = "reference.pt"  # the reference's outputs, and the awkward inputs that it took
_LAYERS = "layers.pt"  # the outputs of the reference's layers, and the inputs that gave them
_CALLS_FOR_LAYERS = 4

AwkwardInputs = dict[str, tuple[Tensor, ...]]


@dataclass(frozen=True)
class CheckRequests:
    """The worker's side of `driver.Driver`. `protocol.Requests` says what each request does."""

    build: Callable[[WeightLoader], Benchmark]  # calls its argument on the module, before any setting is applied
    folder: Path
    trial: Trial = "usual"

    def reference(self, is_rounded: bool) -> None:
        has_weights = (self.folder / _WEIGHTS).exists()
        prepare = self._load_weights if has_weights else self._save_weights
        benchmark = self.build(prepare)
        recorded = benchmark.record_draws() if self.trial == "dropout" else benchmark.record(seed=0)
        accepted: AwkwardInputs = {}
        if self.trial == "awkward":
            accepted = _record_awkward_inputs(benchmark, recorded, is_rounded)
        torch.save((recorded, accepted), self.folder / _REFERENCE)

    def check(self, jitter_share: float, seed: int) -> OutputComparison:
        def prepare(module: nn.Module) -> None:
            self._load_weights(module)
            if jitter_share:
                jitter(list(module.parameters()), jitter_share, check_generator(seed))

        if jitter_share:  # The seed is then the jitter's alone, and the model draws what the reference drew.
            return self._compare(prepare, seed=0)
        return self._compare(prepare, seed)

    def check_variant(self, shares_weights: bool) -> OutputComparison:
        overlaps: list[Overlap] = []
        common: set[str] = set()

        def prepare(module: nn.Module) -> None:
            saved = self._read_weights(_WEIGHTS)
            original = saved
            if (self.folder / _ORIGINAL_WEIGHTS).exists():
                original = self._read_weights(_ORIGINAL_WEIGHTS)
            fitting, overlap = fitting_weights(module, saved, original)
            overlaps.append(overlap)
            common.update(fitting)
            load_tensors(module, fitting if shares_weights else {})

        compared = self._compare(prepare, seed=0, common=common)
        compared["overlap"] = overlaps[0]
        return compared

    def layer_sensitivity(self, tolerance: float, may_amplify: bool, may_change: bool) -> LayerSensitivity:
        modules: list[nn.Module] = []
        benchmark = self.build(modules.append)
        module = modules[0]
        self._load_weights(module)
        sensitivity = weight_search.layer_sensitivity(
            module, benchmark.call_on_example, tolerance, may_amplify, may_change
        )
        (self.folder / _WEIGHTS).rename(self.folder / _ORIGINAL_WEIGHTS)
        self._save_weights(module)
        return sensitivity

    def reference_layers(self) -> None:
        benchmark, module = self._build_with_module()
        _, awkward_inputs = torch.load(self.folder / _REFERENCE, mmap=True, weights_only=False)
        numbers = islice(benchmark.calls_to_verify(), _CALLS_FOR_LAYERS)
        calls = [tuple(map(on_host, benchmark.inputs_of_call(number))) for number in numbers]
        calls += awkward_inputs.values()
        shapes = [x.shape for x in calls[1]]  # A program is built for one of a workload's many sizes.
        calls = [inputs for inputs in calls if [x.shape for x in inputs] == shapes]
        torch.save((calls, _layer_outputs(benchmark, module, calls)), self.folder / _LAYERS)

    def layer_errors(self) -> list[dict[str, float]]:
        calls, reference = torch.load(self.folder / _LAYERS, weights_only=False)
        torch._inductor.config.fallback_random = True
        candidate = _layer_outputs(*self._build_with_module(), calls)
        return list(map(layer_errors, candidate, reference))

    def train(self, order: TrainingOrder, report: Callable[[str], None]) -> TrainingRun:
        def prepare(module: nn.Module) -> None:
            if not (self.folder / _WEIGHTS).exists():
                self._save_weights(module)
            elif order["weights"] == "all":
                self._load_weights(module)
            elif order["weights"] == "fitting":
                self._load_fitting_weights(module)
            if order["jitter"]:
                jitter_weights(module.parameters(), order["jitter"], order["replica"])

        return train_with_curves(partial(self.build, prepare), order, report)

    def with_shared_weights(self, then: WeightLoader, order: ExportOrder) -> Benchmark:
        """Builds one side of an export, with the weights that verification would give it."""

        def prepare(module: nn.Module) -> None:
            if order["side"] == "reference":
                self._save_weights(module)
            elif order["side"] == "baseline" or not order["is_other_model"]:
                self._load_weights(module)
            elif order["shares_weights"]:
                self._load_fitting_weights(module)
            then(module)

        return self.build(prepare)

    def _compare(self, prepare: WeightLoader, seed: int, common: set[str] | None = None) -> OutputComparison:
        """Builds the candidate, and compares it with the saved reference.

        For a variant, `prepare` fills `common` with the names of the tensors that both models have.
        """
        reference, awkward_inputs = torch.load(self.folder / _REFERENCE, mmap=True, weights_only=False)
        # Or compiled code would draw other numbers than eager code does from the same seed.
        torch._inductor.config.fallback_random = reference.draws_random_numbers or self.trial == "dropout"
        benchmark = self.build(prepare)
        if self.trial == "dropout":
            return {"findings": {}, "columns": {}, "randomness": compare_draws(benchmark.record_draws(), reference)}

        candidate = benchmark.record(seed)
        _replay_awkward_inputs(benchmark, candidate, awkward_inputs, seed)
        if common is not None:
            keep_common_layers(candidate, reference, common)
        compared = compare_outputs(candidate, reference, benchmark.config.model.task_name, bool(benchmark.sample_set))
        if benchmark.verified_items:
            compared["columns"]["verified_items"] = benchmark.verified_items
        compared["has_dropout"] = candidate.has_dropout or reference.has_dropout
        return compared

    def _build_with_module(self) -> tuple[Benchmark, nn.Module]:
        """Builds the benchmark on the saved weights, and also returns the module that it was built from."""
        modules: list[nn.Module] = []

        def prepare(module: nn.Module) -> None:
            self._load_weights(module)
            modules.append(module)

        return self.build(prepare), modules[0]

    def _save_weights(self, module: nn.Module) -> None:
        tensors = {name: tensor.detach().cpu() for name, tensor in held_tensors(module).items() if not tensor.is_meta}
        parameters = [name for name, _ in module.named_parameters()]
        torch.save(SavedWeights(tensors, parameters), self.folder / _WEIGHTS)

    def _load_weights(self, module: nn.Module) -> None:
        load_tensors(module, self._read_weights(_WEIGHTS).tensors)

    def _load_fitting_weights(self, module: nn.Module) -> None:
        saved = self._read_weights(_WEIGHTS)
        fitting, _ = fitting_weights(module, saved, original=saved)
        load_tensors(module, fitting)

    def _read_weights(self, file_name: str) -> SavedWeights:
        saved: SavedWeights = torch.load(self.folder / file_name, mmap=True, weights_only=False)
        return saved


def _layer_outputs(benchmark: Benchmark, module: nn.Module, calls: Sequence[Inputs]) -> list[LayerOutputs]:
    """Returns the layers' outputs for each call, from a program in the benchmark's setting that returns them."""
    placed = [tuple(map(benchmark.place, inputs)) for inputs in calls]
    watched = WithLayerOutputs(module)
    with state_kept(module):
        program = benchmark.build_program(watched, Workload.of_tensors(placed[0]).cloned())
    outputs: list[LayerOutputs] = []
    for number, inputs in enumerate(placed):
        seed_everything(number)
        outputs.append({})
        with suppress(Exception):  # A guard may refuse an awkward input.
            outputs[-1] = {key: on_host(x) for key, x in program(*(x.clone() for x in inputs)).items()}
    return outputs


def _record_awkward_inputs(benchmark: Benchmark, reference: RecordedOutputs, is_rounded: bool) -> AwkwardInputs:
    """Adds the reference's results on awkward inputs. Returns the inputs on which it neither raised nor gave NaN."""
    accepted: AwkwardInputs = {}
    for name, inputs in benchmark.awkward_inputs(is_rounded).items():
        restore = save_state(benchmark.eager_module or nn.Module())
        with suppress(Exception):
            recorded = benchmark.record_on(inputs, seed=0)
            if not recorded.has_nan():
                accepted[name] = tuple(on_host(x) for x in inputs)
                reference.awkward[name] = recorded
        if name not in accepted:  # The candidate will not make this call.
            restore()
    return accepted


def _replay_awkward_inputs(benchmark: Benchmark, candidate: RecordedOutputs, inputs: AwkwardInputs, seed: int) -> None:
    """Adds the candidate's results on the inputs that the reference took.

    A call that raises counts as one whose outputs are missing, unless the program may refuse inputs.
    """
    for name, tensors in inputs.items():
        try:
            candidate.awkward[name] = benchmark.record_on(tensors, seed)
        except Exception as error:
            print(f"On {name}: {error!r}")
            if isinstance(error, MemoryError | torch.OutOfMemoryError | ImportError):
                raise
            if benchmark.may_refuse:
                continue
            if isinstance(error, Unsupported):
                raise
            candidate.awkward[name] = RecordedOutputs()
