"""Writes one side of an export of `generate`: the model, its engine, and the code that loads them."""

from functools import partial

import torch
from torch import nn

from bench_runner.benchmarks.benchmark import Benchmark, ProgramSource
from bench_runner.benchmarks.generation.forced import inputs_by_name
from bench_runner.benchmarks.generation.free import FreeGeneration
from bench_runner.exporting import generation_samples, support
from bench_runner.exporting.approximations import approximations_in
from bench_runner.exporting.describing import describe_generator
from bench_runner.exporting.members import Member
from bench_runner.exporting.side_writer import SideWriter
from bench_runner.portable.arguments import Arguments
from bench_runner.portable.decoding import Decoding
from bench_runner.portable.exported_module import DESCRIPTION
from bench_runner.portable.precision import weights_to
from bench_runner.protocol import SideSummary
from bench_runner.status import NotFast

_OTHER_CALLS = "It takes prompts and batches of any size. An option that it cannot honour runs in the model's own code."


class GenerationWriter(SideWriter):
    def add_module(self, module: nn.Module) -> None:
        """Saves the model of transformers alone, since a wrapper would hold a call's options."""
        if not (self._folder / self._module_file).exists():
            model = next(part for part in module.modules() if hasattr(part, "can_generate"))
            weights_to(model, torch.float32)  # transformers loads a checkpoint in its own type.
            self._write_module(model, entry_points=["generate"])

    def add_program(self, benchmark: Benchmark, source: ProgramSource) -> None:
        assert isinstance(benchmark, FreeGeneration)
        member = self._handed_over(benchmark, source, part="", arguments=[])
        self._members.append(member)
        if self._side == "export":
            self._add_guards(benchmark, member)

    def _add_guards(self, benchmark: FreeGeneration, member: Member) -> None:
        """Writes how `apply` recognises the model, and which of the engine's approximations the proof will judge."""
        ranked = sorted(benchmark.held_out, key=lambda call: call.size)
        ends = ranked[:1] + ranked[1:][-1:]
        calls = [benchmark.call_of(tuple(map(benchmark.placed_copy, call.tensors))) for call in ends]
        exported = describe_generator(
            self._original().module, calls[0], self._is_built_in(benchmark), self._autocast_of(benchmark)
        )
        self._write(exported, self._folder / member.folder / DESCRIPTION)
        used = approximations_in(calls, benchmark.program.engine, partial(_is_taken, benchmark))
        Decoding(proven=used).save(self._folder)
        support.copy_launcher_into(self._folder)

    def finish(self, benchmark: Benchmark) -> SideSummary:
        assert isinstance(benchmark, FreeGeneration)
        packages = self._write_code(benchmark, tracks=None)
        if self._side == "reference":
            generation_samples.write_samples(benchmark, self._order)
        inputs = inputs_by_name(benchmark.module, benchmark.call_of(benchmark.held_out[0].tensors))
        return {
            "requirements": self._requirements(packages),
            "facts": self._facts_of(benchmark),
            "inputs": [f"{name} {list(x.shape)}" for name, x in inputs.items()],
            "call": "",
            "other_sizes": _OTHER_CALLS,
            "separates": False,
            "preprocessing": None,
        }


def _is_taken(benchmark: FreeGeneration, call: Arguments) -> bool:
    try:
        benchmark.program.engine.generate(benchmark.module, *call)
    except NotFast:
        return False
    return True
