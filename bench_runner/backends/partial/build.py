"""Builds a module's program: of the whole module if the mode takes that, and else of its parts."""

import gc
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import torch
from torch import nn

from bench_runner.backends.artifact_cache import name_for
from bench_runner.backends.mode import Mode
from bench_runner.backends.partial import obstacles
from bench_runner.backends.partial.choosing import choose_parts
from bench_runner.backends.partial.part import Part, WholeModel
from bench_runner.backends.partial.program import PartialProgram
from bench_runner.backends.program import Program
from bench_runner.backends.workload import Workload
from bench_runner.models.state import describe_structure

_PLAN = "plan.pt"


@dataclass(frozen=True)
class _Plan:
    """The parts that a measurement's first process chose. Its later ones, which check them, build just the same."""

    parts: list[Part]
    share: float  # of the model's arithmetic
    obstacle: str


def build_whole_or_in_parts(mode: Mode, module: nn.Module, workload: Workload) -> Program:
    """Raises what the whole module's build did, if the mode takes no worthwhile part either."""
    captures_graph = mode.spec.artifact_suffix is not None  # What it builds then stands without the module.
    if not captures_graph or module.training or not workload.is_whole_step:
        return mode.build(module, workload)

    model = WholeModel(mode, module, workload)
    saved = mode.context.measurement_cache.find(_name_of_plan(model))
    if saved:
        return _build_as_planned(model, torch.load(saved.folder / _PLAN, weights_only=False))
    try:
        program = mode.build(module, workload)
    except Exception as error:
        if not obstacles.lies_in_the_model(error):
            raise
        in_parts = _build_in_parts(model, obstacles.describe(error))
        if not in_parts:
            raise
        return in_parts

    obstacle = obstacles.too_few_sizes(model, program)
    if obstacle:
        return _build_in_parts(model, obstacle) or program
    if not program.notes.guarded_lines or _is_known_to_hold(model):
        return program
    obstacle = obstacles.other_branch(model, program)
    if obstacle:
        in_parts = _build_in_parts(model, obstacle)
        if in_parts:
            return in_parts
    mode.context.measurement_cache.get(_name_of_whole(model), lambda _: None)
    return mode.build(module, workload)  # anew, since those calls may have moved the program's state


def _name_of_plan(model: WholeModel) -> str:
    """The name holds for other weights too, since a check may make some up."""
    workload = model.workload
    calls = (workload.shapes, workload.example.shapes)
    return f"parts-{name_for(model.mode.spec.mode, describe_structure(model.module), calls)}"


def _name_of_whole(model: WholeModel) -> str:
    context = model.mode.context
    weights = context.name_of(model.module)
    return f"whole-{name_for(_name_of_plan(model), weights)}"


def _is_known_to_hold(model: WholeModel) -> bool:
    return model.mode.context.measurement_cache.find(_name_of_whole(model)) is not None


def _build_in_parts(model: WholeModel, obstacle: str) -> Program | None:
    built, share = choose_parts(model)
    if not built:
        return None
    plan = _Plan([part for part, _ in built], share, obstacle)

    def save(folder: Path) -> None:
        torch.save(plan, folder / _PLAN, pickle_module=cloudpickle)

    model.mode.context.measurement_cache.get(_name_of_plan(model), save)
    gc.collect()  # The survey's copies of tensors lie in cycles, and would count in the peak.
    return PartialProgram(model.mode, model.module, [(part.call, program) for part, program in built], share, obstacle)


def _build_as_planned(model: WholeModel, plan: _Plan) -> Program:
    parts = []
    for part in plan.parts:
        with model.alone(part) as alone, model.left_as_it_is():
            parts.append((part.call, model.mode.build(alone, part.workload.cloned())))
    return PartialProgram(model.mode, model.module, parts, plan.share, plan.obstacle)
