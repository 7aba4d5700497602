"""Captures an unedited module as a graph with no side effects, for one shape of its input or with dynamic axes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import resolve_name
from torch.utils import _pytree as pytree

from bench_runner.backends.graph.guards import add_guards
from bench_runner.backends.graph.python_numbers import ModelCode
from bench_runner.backends.graph.reads import Answers, Recording, Replaying
from bench_runner.backends.graph.recurrent import whole_recurrent_layers
from bench_runner.backends.graph.skeleton import skeleton_of, take_apart
from bench_runner.config.precision import Precision
from bench_runner.models.precision import with_autocast
from bench_runner.models.state import describe_structure, held_tensors, state_kept
from bench_runner.portable.output_form import COMPUTED, CONSTANTS, OutputForm
from bench_runner.portable.users_lines import line_of_error
from bench_runner.status import Unsupported

LateForm = Callable[[], OutputForm]  # to call once tracing is over
DynamicAxes = Sequence[Mapping[int, str]]  # for each input, the names of its dynamic axes by their places


@dataclass(frozen=True)
class Captured:
    """A module's graph, and how to rebuild the module's output from what the graph returns."""

    program: ExportedProgram
    form: OutputForm
    holds_values: bool  # It has what Python read from the example, or what the model kept of it.


class _Wrapped(nn.Module):
    """Returns the model's output as it is where torch.export can, so that a saved program works without us."""

    def __init__(
        self,
        model: nn.Module,
        new_tracing: Callable[[], Replaying],
        keep: Callable[[LateForm], None],
        assigned: list[str],
        axes: DynamicAxes,
    ):
        super().__init__()
        self._axes = axes
        self._assigned = assigned
        self.model = model
        self._new_tracing = new_tracing
        self._keep = keep

    def forward(self, *inputs: Tensor) -> Any:
        if any(self._axes):
            _equate_axes(inputs, self._axes)
        with _assignments_in_place(self.model, self._assigned), self._new_tracing() as tracing:
            output = self.model(*inputs)
        leaves, structure = pytree.tree_flatten(output)
        values = [leaf for leaf in leaves if isinstance(leaf, COMPUTED)]
        template = take_apart(output, values)
        returned: Any = values
        with suppress(NotImplementedError):
            pytree.treespec_dumps(structure)
            variable_leaves = [leaf for leaf in leaves if not isinstance(leaf, CONSTANTS)]
            if list(map(id, variable_leaves)) == list(map(id, values)):
                returned = output
        assumptions = tuple(assumption for assumption, _ in tracing.assumed)
        is_whole = returned is output and not assumptions
        self._keep(lambda: OutputForm(*skeleton_of(template), assumptions, is_whole))
        if not tracing.assumed:
            return returned
        return returned, [value for _, value in tracing.assumed]


def _equate_axes(inputs: Sequence[Tensor], axes: DynamicAxes) -> None:
    """Tells the tracer that axes of one name are equal. It gives each a symbol of its own."""
    sizes: dict[str, Any] = {}
    for x, names in zip(inputs, axes, strict=True):
        for axis, name in names.items():
            torch._check(sizes.setdefault(name, x.shape[axis]) == x.shape[axis])


def _place_of_buffer(model: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    """The dict that holds a buffer, and its key there."""
    path, _, key = name.rpartition(".")
    return model.get_submodule(path)._buffers, key


@contextmanager
def _assignments_in_place(model: nn.Module, names: list[str]) -> Iterator[None]:
    """Turns `self.buffer = new` into a write to the buffer, which a graph can carry from one call to the next."""
    places = [_place_of_buffer(model, name) for name in names]
    originals: list[Any] = [buffers[name] for buffers, name in places]
    for (buffers, name), original in zip(places, originals, strict=True):
        buffers[name] = original.clone()  # The model may return what it held before.
    yield
    for (buffers, name), original in zip(places, originals, strict=True):
        original.copy_(buffers[name])
        buffers[name] = original


def _assigned_buffers(module: nn.Module, call: Callable[[], object]) -> list[str]:
    """The buffers that the call replaces by a tensor of the same shape. Others are caches, which it fills once."""
    before = dict(module.named_buffers())
    call()
    after = dict(module.named_buffers())
    return [name for name, old in before.items() if after.get(name, old) is not old and after[name].shape == old.shape]


def weight_name(target: str) -> str:
    """The model's own name for a weight of the captured program."""
    return target.removeprefix("model.")


def forget_lines(program: ExportedProgram) -> None:
    """Removes the nodes' stack traces, which name the user's files."""
    for module in program.graph_module.modules():
        if not isinstance(module, torch.fx.GraphModule):
            continue
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)


def _state_of(module: nn.Module) -> Any:
    """Differs after a call that has changed one of the module's tensors or plain attributes."""
    tensors = held_tensors(module).values()
    return repr(describe_structure(module)), [(id(x), x.is_inference() or x._version) for x in tensors]


def capture(
    module: nn.Module,
    inputs: tuple[Tensor, ...],
    precision: Precision,
    axes: DynamicAxes = (),
    keeps_sizes: bool = False,
) -> Captured:
    """The module's graph. Raises Unsupported, with the operator and the line that stood in the way.

    With `keeps_sizes`, the model's `len`, `int` and the like do not fix a dynamic axis.
    """
    device_type = inputs[0].device.type
    with state_kept(module), torch.no_grad(), torch.random.fork_rng([]):
        # This call also fills the model's caches, such as that of rotary embeddings, so that the graph only reads them.
        forward = with_autocast(module, precision, device_type)
        first_buffers = dict(module.named_buffers())
        first_state = _state_of(module)
        code = ModelCode()
        with Recording(module) as recording, code.watching() if keeps_sizes else nullcontext():
            assigned = _assigned_buffers(module, lambda: forward(*(x.clone() for x in inputs)))
        keeps_something = _state_of(module) != first_state
        for name in assigned:  # The graph starts from the state that the model had.
            buffers, key = _place_of_buffer(module, name)
            buffers[key] = first_buffers[name]
        export = with_autocast(
            partial(_export, module, recording, assigned, axes), precision, device_type, cache_enabled=False
        )
        with whole_recurrent_layers(), code.keeping_sizes():
            program, form = export(inputs)
        _copy_caches(program)
    return Captured(program, form, holds_values=keeps_something or bool(form.assumptions))


def _export(
    module: nn.Module, recording: Recording, assigned: list[str], axes: DynamicAxes, inputs: tuple[Tensor, ...]
) -> tuple[ExportedProgram, OutputForm]:
    """Exports the module, at first assuming only its branches' outcomes.

    A number that is read stays a variable of the graph, unless Python needs its value.
    """
    forms: list[LateForm] = []
    tracings: list[Replaying] = []
    dynamic_shapes = None
    if any(axes):
        dynamic_shapes = (tuple(dict.fromkeys(names, Dim.AUTO) for names in axes),)

    def attempt(assumed: Answers) -> ExportedProgram:
        def new_tracing() -> Replaying:
            tracings.append(Replaying(assumed, recording.constants))
            return tracings[-1]

        wrapped = _Wrapped(module, new_tracing, forms.append, assigned, axes)
        aliases = tuple(x.detach() for x in inputs)  # An export that fails leaves its marks on the tensors.
        return torch.export.export(wrapped, aliases, dynamic_shapes=dynamic_shapes, strict=False)

    try:
        try:
            program = attempt(recording.outcomes)
        except GuardOnDataDependentSymNode:
            if len(recording.outcomes) == len(recording.answers):
                raise
            program = attempt(recording.answers)
        program = _without_broken_guards(_without_broken_guards(program).run_decompositions({}))
        if recording.constants and program.graph_signature.parameters_to_mutate:
            raise ValueError("Python reads the values of parameters, and each call changes some.")
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Unsupported(_explain(error, tracings[-1].failed_function if tracings else None)) from error
    form = forms[-1]()
    computed = [name for name in program.graph_signature.user_outputs if isinstance(name, str)]
    if any(axes) and len(computed) < len(form.slots) + len(form.assumptions):
        raise Unsupported("The model returns a size that tracing has fixed.")
    add_guards(program, inputs)
    return program, form


def _without_broken_guards(program: ExportedProgram) -> ExportedProgram:
    """torch 2.9 writes guards on the sizes of `*inputs` that it cannot run. The graph's range has them anyway."""
    if torch.__version__ < "2.10":
        program._guards_code = []
    return program


def _explain(error: Exception, function: Any) -> str:
    if isinstance(error, GuardOnDataDependentSymNode):
        what = "A branch"
        cause = "Python needs a number that only the input gives. Use torch.where or torch.cond."
    else:
        what = "The code"
        cause = " ".join(str(error).strip().split("\n\n")[0].split())[:300]
    name = function and (resolve_name(function) or getattr(function, "__name__", None))
    return f"{name or what} at {line_of_error(error)} cannot be exported: {cause}"


def _copy_caches(program: ExportedProgram) -> None:
    """Gives the program its own copy of the caches, so that restoring the module's state does not empty them.

    Only the buffers that each call changes are to go back with the module.
    """
    signature = program.graph_signature
    changing = {*signature.buffers_to_mutate.values(), *signature.parameters}
    for held in (program.state_dict, program.constants):
        for name, value in held.items():
            if isinstance(value, Tensor) and name not in changing:
                held[name] = value.clone()
