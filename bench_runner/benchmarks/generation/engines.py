"""What both ways of decoding share: finding the model that generates, and building its engine."""

from typing import Any

import torch

from bench_runner.backends.generation import GenerationProgram, GenerationWork
from bench_runner.backends.int8.in_torch import quantize_in_torch
from bench_runner.backends.quantization_job import QuantizationJob
from bench_runner.backends.workload import Workload
from bench_runner.benchmarks.benchmark import Benchmark
from bench_runner.benchmarks.generation.forced import ForcedLogits
from bench_runner.benchmarks.spec import GenerateSpec
from bench_runner.models.model import Model
from bench_runner.models.precision import prove_precision, with_autocast
from bench_runner.status import Unsupported


def generating_module(model: Model, options: GenerateSpec) -> Any:
    """Returns the model of transformers, with the cache that the options choose."""
    module: Any = model.bare_module
    if not (hasattr(module, "can_generate") and module.can_generate()):
        raise Unsupported(f"{type(module).__name__} is no model of transformers that generates. Use suite=inference.")
    if options.cache == "none":
        module.generation_config.use_cache = False
    elif options.cache == "static":
        module.generation_config.cache_implementation = "static"
    if options.cache == "static" or not options.replays_calls:  # On a GPU, transformers would compile by itself.
        module.generation_config.disable_compile = True
    return module


class EngineBuilder(Benchmark):
    """A benchmark whose program is an engine."""

    def build_engine(self, forced: ForcedLogits, work: GenerationWork, example: Workload) -> GenerationProgram:
        """Returns the engine for the module in `forced`, which then uses it. `example` is a call of `forced`."""
        quantization = None
        if self.precision.quantize:
            if self.precision.quantize == "int8" and self.config.optimize.fuses_int8:
                raise Unsupported("Compiled int8 holds one call of one shape. Use precision=int8_dynamic.")
            quantization = QuantizationJob(self.config, self.context)
            quantize_in_torch(quantization, forced, example)
        elif not (self.verifying or self.config.optimize.has_own_allocator):
            forward = with_autocast(forced, self.precision, self.device_type)
            prove_precision(forced.inner, lambda: forward(*example.example.tensors), self.precision)

        with self.building():
            program = self.mode.build_generation(forced.inner, work)
        program.quantization = quantization
        program.engine.allow_on_trial(may_change_words=bool(self.config.verify.max_wer))
        self.programs.append(program)
        forced.engine = program.engine
        if self.verifying:
            self._example_calls.append((forced, example.example.tensors))
        elif self._setup.is_brief and self.config.optimize.has_own_allocator and self.device_type == "cpu":
            self._page_out(forced)
        return program

    def _page_out(self, forced: ForcedLogits) -> None:
        """Leaves torch's weights on the disk, where they count towards the peak only if a call reads them."""
        weights = {name: weight.data for name, weight in forced.named_parameters()}
        name = f"weights-{self.context.code_name}"
        entry = self.context.job_cache.get(name, lambda folder: torch.save(weights, folder / "weights.pt"))
        mapped = torch.load(entry.folder / "weights.pt", mmap=True)
        for name, weight in forced.named_parameters():
            weight.data = mapped[name]
