"""The `replay` benchmark."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from bench_runner.backends.artifact_cache import ArtifactCache
from bench_runner.backends.routing.splitting import find_mask
from bench_runner.backends.workload import Call, Inputs, Workload
from bench_runner.benchmarks.benchmark import Setup
from bench_runner.benchmarks.real_calls.gathering import CallSource
from bench_runner.benchmarks.real_calls.held_out import HeldOut
from bench_runner.benchmarks.real_calls.sample import RealCall, RealCalls
from bench_runner.benchmarks.timed_calls import TimedCalls
from bench_runner.benchmarks.verification_input import CheckInputs
from bench_runner.models.examples.binding import with_example
from bench_runner.models.examples.resizing import batch_size_of
from bench_runner.models.examples.saved import SavedExample
from bench_runner.models.examples.source import InputRequest
from bench_runner.models.model import Model, materialise_lazy_layers
from bench_runner.status import Unsupported
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs

_MASKS = ("attention_mask", "pixel_mask")  # whose zeros mark padding


class Replay(TimedCalls):
    """Timed: each real call's forward pass in eval mode with gradients off, on inputs that are already on the device.

    That includes entering autocast, freeing the previous output and waiting for the device. It leaves out the
    tokenizer or processor. A step is one pass over the calls, and its time is their sum.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._real: RealCalls | None = None
        model = self.load_model()
        assert self._real is not None
        real = self._real
        self._real = None
        self.output_key: str | int | None = model.output_key

        workload = self._workload_of(real)
        example = workload.example
        materialise_lazy_layers(model.module, example.tensors)
        self._note_calls(model, real)
        if self.verifying:
            self.workload = workload  # Elsewhere it would count towards the peak.
            self._hold_out(model, real, example.cloned().tensors)
        self.convert(model.module)
        self.forward = self.optimize(model.module, workload).forward
        self.set_calls([call.tensors for call in real.timed])

    def bind_input(self, model: Model) -> Model:
        """Gathers the real calls, and returns the model wrapped so that it takes one as flat tensors."""
        folder = self._setup.exports_dir or self._setup.cache_dir / "exports"
        self.source = CallSource.of(self.config, self.name, model, ArtifactCache(folder, user=self.name))
        _, key = self.config.sample_sources(self.name)
        real = self._real = self.source.calls_of(key)
        self.warnings += real.warnings
        self.facts["source_files"] |= real.source_files
        if real.form is None:
            return model
        tensors = real.typical.tensors
        args, kwargs = real.form.filled(tensors)
        model = replace(model, example=SavedExample((tuple(args), kwargs)))
        return with_example(model, InputRequest(batch_size_of(tensors), (), self.use, self.config.seed), False)

    def _workload_of(self, real: RealCalls) -> Workload:
        """Returns copies of the calls to build for, on the device. Plain eager builds nothing, and needs only one."""
        optimize = self.config.optimize
        calls = real.calls
        if optimize.is_eager and not (
            optimize.by_length or optimize.routes or self.config.precision.quantize or self.verifying
        ):
            calls = [real.typical]
        return Workload([Call(tuple(map(self.placed_copy, call.tensors)), real.form) for call in calls])

    def _note_calls(self, model: Model, real: RealCalls) -> None:
        """Records what one pass gets through."""
        timed = real.timed
        shapes = [list(x.shape) for x in real.typical.tensors]
        self.facts["input_shape"] = shapes[0] if len(shapes) == 1 else shapes
        self.facts["calls"] = len(timed)
        self.facts["example_hash"] = real.digest
        self.facts["preparation_s"] = sum(call.preparation_s for call in timed) or None
        chunk = self.config.chunk_of(self.name)
        if chunk:
            self.facts["chunk_size"] = str(chunk.spelling)

        work = sum(call.size for call in timed)
        mask = _mask_in(model, timed)
        if mask:
            index, real_value = mask
            positions = sum(call.tensors[index].numel() for call in timed)
            filled = sum(int((call.tensors[index] == real_value).sum()) for call in timed)
            self.facts["padding_share"] = 1 - filled / positions
            work = filled
        self.work_sizes |= {"items": sum(call.items for call in timed), "work": work}
        audio_s = sum(call.audio_s for call in timed)
        if audio_s:
            self.work_sizes["audio_s"] = audio_s
        if not (self.config.optimize.is_eager or HeldOut(real, self.config).has_other_values):
            self.warn(
                "There are only the values that this mode was built on, so the check cannot see one that was "
                "baked in. Give more calls."
            )

    def _hold_out(self, model: Model, real: RealCalls, example: Inputs) -> None:
        """Chooses the calls to verify on."""
        calls = HeldOut(real, self.config).for_check(self.sample_set or "few")
        self._held_out = [call.tensors for call in calls]
        self.verified_items = sum(call.items for call in calls)
        self._check_inputs = CheckInputs(self.config, model, example, batch_size_of(example), (), self.place)

    def _calibration_name(self) -> str:
        return self.source.name

    def _calibration(self, example: Inputs) -> list[Inputs]:
        key, replayed = self.config.sample_sources(self.name)
        held_out = HeldOut(self.source.calls_of(key), self.config)
        calls: list[RealCall] = held_out.for_calibration(is_shared=key == replayed)
        return [tuple(map(self.placed_copy, call.tensors)) for call in calls]

    def record_call(self, call: int, record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        inputs = self.inputs_of_call(call)
        record.add_output(self.forward(*inputs), self.output_key, inputs)


def _mask_in(model: Model, calls: list[RealCall]) -> tuple[int, int] | None:
    """Returns which input marks the padding, by its name or else by its values, and its value at real positions."""
    for index, spec in enumerate(model.inputs):
        if spec.name in _MASKS and all(
            ((call.tensors[index] == 0) | (call.tensors[index] == 1)).all() for call in calls
        ):
            return index, 1
    with suppress(Unsupported):
        return find_mask(Workload([Call(call.tensors) for call in calls]))
    return None
