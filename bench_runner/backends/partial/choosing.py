"""Chooses the largest submodules that a mode takes, from the top down, and builds their programs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import nn

from bench_runner.backends.partial.obstacles import describe, lies_in_the_model
from bench_runner.backends.partial.other_inputs import like_example, spread_calls
from bench_runner.backends.partial.part import Part, WholeModel
from bench_runner.backends.partial.survey import CallsOfForm, Shapes, Submodule, Survey, record_arguments
from bench_runner.backends.program import Program
from bench_runner.backends.routing.edges import edge_calls
from bench_runner.backends.routing.proof import proven_range
from bench_runner.backends.workload import Call, Inputs, Workload
from bench_runner.models.module_marks import without_wrappers
from bench_runner.portable.fast_parts import Form, PartCall
from bench_runner.portable.precision import placed
from bench_runner.portable.shapes import ShapeRange, size_of
from bench_runner.status import Unsupported

_REAL_CALLS = 5
_OTHER_VALUES = 8
_SMALL_CALL = 2**14  # values. A larger one is tried with other values only once or twice.
_MOST_ATTEMPTS = 64
_MOST_PROGRAMS = 6  # of one submodule. Each holds its weights again.
_LEAST_SHARE = 0.002  # of the model's work, in one part
_LEAST_TOTAL_SHARE = 0.05
_ROOM = 4  # times the largest size that was seen, on an axis whose size depends on values

Built = list[tuple[Part, Program]]


@dataclass(frozen=True)
class _Order:
    """A program to try."""

    form: Form
    shapes: ShapeRange
    examples: dict[Shapes, int]  # the calls to record for it, each with the pass that makes it


def choose_parts(model: WholeModel) -> tuple[Built, float]:
    """Returns the parts with their programs, and their share of the model's work. No parts if they gain too little."""
    chooser = _Chooser(model)
    built = chooser.run()
    if chooser.share < _LEAST_TOTAL_SHARE:
        return [], 0.0
    return built, chooser.share


class _Chooser:
    def __init__(self, model: WholeModel) -> None:
        self._model = model
        workload = model.workload
        context = model.mode.context
        real = [call.tensors for call in spread_calls(workload, _REAL_CALLS)]
        count = _OTHER_VALUES if size_of([x.shape for x in real[0]]) <= _SMALL_CALL else 1
        others = like_example(real[0], context, count)
        self._passes_of_one_size = [0, *range(len(real), len(real) + len(others))]
        edges = [call.tensors for call in edge_calls(workload, workload.shapes)]
        self._survey = Survey(model.module, model.forward, context.device)
        with model.left_as_it_is():
            self._survey.run(real, others, edges)
        self._visited: set[nn.Module] = set()
        self._refused: set[str] = set()  # the structures of the submodules that failed
        self._attempts = 0
        self.share = 0.0

    def run(self) -> Built:
        built: Built = []
        model = self._model.module
        level = list(self._candidates_within(without_wrappers(model) or model))
        while level and self._attempts < _MOST_ATTEMPTS:
            level.sort(key=lambda seen: -seen.work)
            level = level[: _MOST_ATTEMPTS - self._attempts]
            examples = self._record_examples(level)
            failed = []
            for seen in level:
                programs = self._build(seen, examples)
                if programs:
                    built += programs
                    self.share += seen.work / self._survey.work
                else:
                    failed.append(seen)
            level = [inner for seen in failed for inner in self._candidates_within(seen.module)]
        order = [seen.path for seen in self._survey.submodules.values()]
        return sorted(built, key=lambda pair: order.index(pair[0].call.path))

    def _candidates_within(self, module: nn.Module) -> Iterator[Submodule]:
        """Yields the outermost submodules that are worth a try. It goes through the others, such as a ModuleList."""
        survey = self._survey
        for child in module.children():
            seen = survey.submodules.get(child)
            if seen is None or child in self._visited:
                continue
            self._visited.add(child)
            is_large = seen.work > _LEAST_SHARE * survey.work and (seen.products or not survey.products)
            if is_large and seen.is_pure and self._ways_to_build(seen):
                yield seen
            else:
                yield from self._candidates_within(child)

    def _ways_to_build(self, seen: Submodule) -> list[list[_Order]]:
        """Returns sets of programs that would take the submodule's calls, the best first."""
        mode = self._model.mode
        has_autocast = bool(mode.spec.precision_in_torch(mode.config.precision).autocast)
        if not seen.forms or any(is_autocast != has_autocast for _, is_autocast in seen.forms):
            return []
        calls_by_pass = [_calls_in(seen, number) for number in self._passes_of_one_size]
        calls_by_pass = [calls for calls in calls_by_pass if calls]
        if len({frozenset(form for form, _ in calls) for calls in calls_by_pass}) > 1:
            return []  # A plain argument follows from the input's values, so most calls would have no program.
        follows_values = len(set(calls_by_pass)) > 1

        ways = []
        has_many_sizes = any(len(calls.passes) > 1 for calls in seen.forms.values())
        if has_many_sizes and mode.spec.takes_any_size:
            ways.append([_for_any_size(form, calls, follows_values) for form, calls in seen.forms.items()])
        if not has_many_sizes or (self._model.workload.shapes.is_fixed and not follows_values):
            ways.append([order for form, calls in seen.forms.items() for order in _for_each_size(form, calls)])
        return [orders for orders in ways if len(orders) <= _MOST_PROGRAMS]

    def _record_examples(self, level: Sequence[Submodule]) -> dict[tuple[nn.Module, Form], list[Inputs]]:
        """Returns real tensors for all the programs of these submodules, from as few passes as can be."""
        wanted = {
            (seen.module, order.form, shapes): number
            for seen in level
            for orders in self._ways_to_build(seen)
            for order in orders
            for shapes, number in order.examples.items()
        }
        passes = [self._survey.passes[number] for number in sorted(set(wanted.values()))]
        with self._model.left_as_it_is():
            return record_arguments(
                self._model.forward,
                passes,
                [seen.module for seen in level],
                is_wanted=lambda *call: wanted.pop(call, None) is not None,
            )

    def _build(self, seen: Submodule, examples: dict[tuple[nn.Module, Form], list[Inputs]]) -> Built:
        """Returns the submodule's programs, or none if the mode does not take it."""
        structure = repr([[type(layer) for layer in seen.module.modules()], list(seen.forms)])
        has_children = next(seen.module.children(), None) is not None
        if structure in self._refused and has_children:
            return []
        for orders in self._ways_to_build(seen):
            self._attempts += 1
            self._model.mode.context.report(f"building {seen.path}")
            try:
                return [self._build_one(seen, order, examples[seen.module, order.form]) for order in orders]
            except Exception as error:
                if not (lies_in_the_model(error) or isinstance(error, Unsupported)):
                    raise
                print(f"{seen.path} is not taken whole. {describe(error)}")
        self._refused.add(structure)
        return []

    def _build_one(self, seen: Submodule, order: _Order, recorded: list[Inputs]) -> tuple[Part, Program]:
        mode = self._model.mode
        channels_last = mode.spec.channels_last
        calls = [Call(tuple(placed(x, x.dtype, channels_last) for x in tensors)) for tensors in recorded]
        calls = [call for call in calls if order.shapes.covers(call.shapes)]
        if not calls:
            raise Unsupported("The model does not call it in the same way twice.")
        of_form = seen.forms[order.form]
        call = PartCall(seen.path, order.form, order.shapes, of_form.output, of_form.axis_orders, channels_last)
        part = Part(call, of_form.arguments, Workload(calls, widened=order.shapes))
        with self._model.alone(part) as alone, self._model.left_as_it_is():
            program = mode.build(alone, part.workload.cloned())
            if program.notes.guarded_lines:
                raise Unsupported(f"It reads a tensor's value at {program.notes.guarded_lines[0]}.")
            if (program.shapes or order.shapes).covers(calls[0].shapes):
                program(*calls[0].cloned().tensors)  # Later, a call that fails would only run the part's own forward.
            shapes = proven_range(mode, alone, part.workload, program)
        if not all(shapes.covers(known.shapes) for known in calls):
            raise Unsupported(f"Its program holds only for the shapes {shapes.describe()}.")
        return replace(part, call=replace(call, shapes=shapes)), program


def _calls_in(seen: Submodule, number: int) -> frozenset[tuple[Form, Shapes]]:
    """Returns the forms and shapes of the submodule's calls in one pass."""
    return frozenset(
        (form, shapes)
        for form, calls in seen.forms.items()
        for shapes, passes in calls.passes.items()
        if number in passes
    )


def _for_each_size(form: Form, calls: CallsOfForm) -> list[_Order]:
    return [_Order(form, ShapeRange.around([shapes]), {shapes: passes[0]}) for shapes, passes in calls.passes.items()]


def _for_any_size(form: Form, calls: CallsOfForm, follows_values: bool) -> _Order:
    """`follows_values` says that other inputs will give sizes that were not seen, as behind a filter."""
    shapes = ShapeRange.around(list(calls.passes))
    if follows_values:
        shapes = replace(shapes, bounds={axis: (1, _ROOM * most) for axis, (_, most) in shapes.bounds.items()})
    # The real calls come first, and so are preferred to those at the edges of the workload's range.
    earliest = sorted(filter(size_of, calls.passes), key=lambda known: calls.passes[known][0])[:_REAL_CALLS]
    return _Order(form, shapes, {known: calls.passes[known][0] for known in earliest})
