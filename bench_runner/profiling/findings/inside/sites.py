"""Follows the calls of one module from one line."""

import sys
import time
import weakref
from itertools import islice
from types import FrameType

import torch
from torch import Tensor, nn

from bench_runner.portable.outermost import ModuleCall
from bench_runner.profiling.findings.inside.arguments import named_tensors, tensors
from bench_runner.profiling.findings.inside.example import Example, keep
from bench_runner.profiling.findings.inside.padding import PaddingLog
from bench_runner.profiling.findings.observed import Site, StackEntry
from bench_runner.scripts.place import Place, absolute, is_our_file, is_users_file

EXAMPLES = 5
_FIRST_PROBES = 20
_PROBE_GAP_S = 0.1
_SAMPLE_GROWTH = 1.25  # Inputs are looked at ever more rarely.
_MOST_RESULTS = 8
_MOST_HELD_BYTES = 128 * 2**20
_ROUNDS_TO_CHECK = 3
_TORCH_FOLDER = torch.__path__[0] + "/"
_UNBATCHED_DIMS = {nn.Linear: 1, nn.Conv1d: 2, nn.Conv2d: 3, nn.Conv3d: 4, nn.Embedding: 1}


class _GraphProbe:
    """A hook that counts a call's graph as used, once a backward pass reaches one of its results."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._is_used = False

    def __call__(self, _gradients: object) -> None:
        if not self._is_used:
            self._is_used = True
            self._site.used_graphs += 1


class SiteLog:
    def __init__(self, call: ModuleCall, name: str, place: Place) -> None:
        layers = list(call.module.modules())
        held = [*islice(call.module.parameters(), 1), *tensors((call.args, call.kwargs))]
        dropouts = [layer for layer in layers if _drops_out(layer)]
        norms = [layer for layer in layers if is_training(layer) and getattr(layer, "track_running_stats", False)]
        self.site = Site(
            name=name,
            place=place,
            stack=_stack(sys._getframe()),
            is_on_cpu=all(tensor.is_cpu for tensor in held),
            is_training=is_training(call.module),
            training_layers=sorted({type(layer).__name__ for layer in dropouts + norms}),
            has_dropout=bool(dropouts),
            is_compiled=any(_is_compiled(layer) for layer in layers),
        )
        self.has_parameters = next(call.module.parameters(), None) is not None
        self.modes = [is_training(layer) for layer in layers]
        self.began_s = time.monotonic()
        self.untimed_s = 0.0
        self.examples: list[Example] = []
        self.wants_examples = self.site.is_on_cpu and self.has_parameters
        self.padding = PaddingLog()
        # A short script may drop its model before the trials. A large model's memory is the script's to free.
        self._is_small = self.wants_examples and _bytes_of(call.module) <= _MOST_HELD_BYTES
        self._held: nn.Module | None = None
        self._unbatched_dim = _unbatched_dim(layers)
        self.module = weakref.ref(call.module)
        self._instances: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._unfinished: Example | None = None
        self._last_backward = -1
        self._last_update = -1
        self._probes = 0
        self._next_probe_s = 0.0

    def before(self, call: ModuleCall, backward_passes: int, optimizer_steps: int) -> None:
        site = self.site
        site.calls += 1
        if not self.has_parameters:
            return
        if self.module() is not call.module or not site.instances:
            self._note_instance(call.module)
        if backward_passes != self._last_backward:
            self._last_backward = backward_passes
            site.backward_rounds += 1
        if optimizer_steps != self._last_update:
            self._last_update = optimizer_steps
            site.update_rounds += 1
        if site.calls >= site.sampled_calls * _SAMPLE_GROWTH and not is_being_recorded():
            self._sample(call)
        if self.wants_examples and len(self.examples) < EXAMPLES and not is_being_recorded():
            self._unfinished = keep(call)
            self.wants_examples = self._unfinished is not None

    def after(self, result: object, duration_s: float, is_timed: bool, backward_passes: int) -> None:
        example = self._unfinished
        self._unfinished = None
        if is_timed:
            self.site.time_s += duration_s
            if example is not None:
                example.duration_s = duration_s
                self.examples.append(example)
                if self._is_small:
                    self._held = self.module()
        else:
            self.untimed_s += duration_s
        if not self.has_parameters or not torch.is_grad_enabled():
            return
        if backward_passes != self._last_backward:  # The call is a whole training step.
            self.site.graphs += 1
            self.site.used_graphs += 1
            self.release()
        elif self._probes < _FIRST_PROBES or time.monotonic() >= self._next_probe_s:
            self._probe_graph(result)

    def release(self) -> None:
        """Lets go of what was kept for the trials."""
        self.wants_examples = False
        self.examples = []
        self._held = None

    def after_backward(self) -> None:
        site = self.site
        site.recent_graphs = 0
        module = self.module()
        # A loss may be made of what hooks collect, and not of the call's results.
        if module is not None and not site.is_trained and site.backward_rounds <= _ROUNDS_TO_CHECK:
            site.gets_gradients |= any(parameter.grad is not None for parameter in module.parameters())

    def _note_instance(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        if id(module) not in self._instances:
            self._instances[id(module)] = module
            self.site.instances += 1

    def _is_single(self, first: Tensor) -> bool:
        if first.dim() == 0:
            return False
        if first.dim() == self._unbatched_dim:
            return True
        # An image of one channel is no batch of one, but a sequence may have its batch second.
        is_sequence = self._unbatched_dim == 1 and first.dim() in (2, 3)
        return first.shape[0] == 1 or (is_sequence and first.shape[1] == 1)

    def _sample(self, call: ModuleCall) -> None:
        site = self.site
        inputs = list(named_tensors((call.args, call.kwargs)))
        calls = site.calls - site.sampled_calls
        self.padding.add(inputs, calls)
        if inputs and self._is_single(inputs[0][1]):
            site.single_calls += calls
        site.sampled_calls = site.calls
        site.takes_graph |= any(tensor.requires_grad for _, tensor in inputs)
        site.detects_anomalies = torch.is_anomaly_enabled()
        site.threads = torch.get_num_threads()

    def _probe_graph(self, result: object) -> None:
        self._probes += 1
        self._next_probe_s = time.monotonic() + _PROBE_GAP_S
        if is_being_recorded():
            return
        probe = _GraphProbe(self.site)
        has_graph = False
        for tensor in tensors(result)[:_MOST_RESULTS]:
            # A view gets a new node when it is changed in place, and its base's node stays in the graph.
            node = tensor.grad_fn
            if tensor._base is not None:
                node = tensor._base.grad_fn
            if node is not None:
                node.register_prehook(probe)
                has_graph = True
        self.site.graphs += has_graph
        self.site.recent_graphs += has_graph


def is_being_recorded() -> bool:
    """Returns whether operators of ours would become part of a function transform, or of a CUDA graph."""
    if torch._C._are_functorch_transforms_active():
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _bytes_of(module: nn.Module) -> int:
    return sum(tensor.nbytes for parameter in module.parameters() for tensor in tensors(parameter))


def is_training(module: nn.Module) -> bool:
    return getattr(module, "training", False)  # A frozen TorchScript module has no mode.


def _drops_out(layer: nn.Module) -> bool:
    if not is_training(layer):
        return False
    if isinstance(layer, nn.modules.dropout._DropoutNd):
        return layer.p > 0
    if isinstance(layer, nn.RNNBase):
        return layer.dropout > 0 and layer.num_layers > 1
    return isinstance(layer, nn.MultiheadAttention) and layer.dropout > 0


def _is_compiled(layer: nn.Module) -> bool:
    return "_orig_mod" in layer._modules or vars(layer).get("_compiled_call_impl") is not None


def _unbatched_dim(layers: list[nn.Module]) -> int:
    """Returns the number of dimensions that one item has without a batch, going by the first layer."""
    for layer in layers:
        if type(layer) in _UNBATCHED_DIMS:
            return _UNBATCHED_DIMS[type(layer)]
    return 1


def _stack(frame: FrameType | None) -> list[StackEntry]:
    """Returns the frames that are neither ours nor torch's, as far out as the user's go."""
    entries = []
    while frame is not None:
        file = frame.f_code.co_filename
        if not is_our_file(file) and not file.startswith(_TORCH_FOLDER):
            entries.append(StackEntry(absolute(file), frame.f_lineno or 0, is_users_file(file), _call_end(frame)))
        frame = frame.f_back
    while entries and not entries[-1].is_users:
        entries.pop()
    return entries


def _call_end(frame: FrameType) -> tuple[int, int] | None:
    if not hasattr(frame.f_code, "co_positions"):  # Python 3.10
        return None
    _, line, _, column = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    if line is None or column is None:
        return None
    return line, column
