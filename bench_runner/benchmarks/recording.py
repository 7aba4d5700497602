"""The part of a benchmark that verification drives: seeded calls, whose results are recorded and not timed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.backends.workload import Inputs
from bench_runner.benchmarks.verification_input import VERIFIED_CALLS, CheckInputs
from bench_runner.config.config import Config
from bench_runner.devices.device import Device
from bench_runner.models.dropout import Dropout, disable_dropout
from bench_runner.models.state import seed_everything
from bench_runner.protocol import OTHER_TORCH_SEED
from bench_runner.verify.checks.awkward_inputs import awkward_inputs
from bench_runner.verify.checks.dropout_calls import DropoutCalls, DropoutRecorder
from bench_runner.verify.checks.randomness import DRAWS, summarise_draws
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs


class Recording(ABC):
    """Records what consecutive calls give. A benchmark says what one call is, in `record_call`."""

    def __init__(self, config: Config, device: Device, training: bool) -> None:
        self.config = config
        self.device = device
        self.training = training
        # Whether a guard may raise for an awkward input. An export then runs the original, but not in training.
        self.may_refuse = not (config.optimize.is_eager or training)
        self.verified_items: int | None = None
        self._check_inputs: CheckInputs | None = None
        self._held_out: list[Inputs] = []  # real batches, which take the place of the usual calls
        self._awkward: Inputs | None = None  # the input of the call that is being recorded
        self._dropout = Dropout()
        self._generators: list[torch.Generator] = []  # the model's own
        self._example_calls: list[tuple[Callable[..., Any], Inputs]] = []  # each program with its example

    @abstractmethod
    def place(self, x: Tensor) -> Tensor:
        """Returns the tensor on the device, in the experiment's precision and layout."""

    def record_call(self, call: int, record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        """Makes the call of that number, and adds its results to the record. `reseed` starts another attempt."""
        raise NotImplementedError(f"{type(self).__name__} needs record_call, or `verifies = False` in its spec.")

    def calls_to_verify(self) -> Iterable[int]:
        """Returns the numbers of the calls to make. Call 0 is on the example, and is not compared."""
        if self._held_out:
            return range(len(self._held_out) + 1)
        return range(VERIFIED_CALLS)

    def inputs_of_call(self, call: int) -> Inputs:
        """Returns a call's input. Only the first is the traced one, so that a baked-in branch or value shows."""
        assert self._check_inputs is not None
        if not call or self._awkward:
            return tuple(x.clone() for x in self._awkward or self._check_inputs.example)
        if self._held_out:
            return tuple(self.place(x).clone() for x in self._held_out[call - 1])
        return self._check_inputs.for_call(call)

    def call_on_example(self) -> list[Any]:
        """Returns each program's output for the input that it was built on."""
        return [forward(*(x.clone() for x in inputs)) for forward, inputs in self._example_calls]

    def record(self, seed: int) -> RecordedOutputs:
        """Returns what consecutive calls give. `seed` is for the random numbers that the model draws."""
        precision = self.config.precision
        record = RecordedOutputs(is_fp16="fp16" in (precision.autocast, precision.weights))
        for call in self.calls_to_verify():
            state_before = self._seed_call(seed, call)
            self.record_call(call, record if call else RecordedOutputs(), partial(self._seed_call, seed, call))
            record.draws_random_numbers |= not torch.equal(state_before, self.device.random_state())
        record.has_dropout = self._dropout.was_on
        return record

    def awkward_inputs(self, is_rounded: bool) -> dict[str, Inputs]:
        """Returns unusual inputs, by name. `is_rounded` says that the other side computes in less than fp32."""
        if self._check_inputs is None:
            return {}
        return self.awkward_forms_of(self.inputs_of_call(1), is_rounded)

    def awkward_forms_of(self, inputs: Inputs, is_rounded: bool) -> dict[str, Inputs]:
        if self.training:  # Batch statistics need values that vary.
            return awkward_inputs(inputs, None)
        return awkward_inputs(inputs, 4.0 if is_rounded else 100.0)  # Half precision has a narrow range.

    def record_on(self, inputs: Inputs, seed: int) -> RecordedOutputs:
        """Returns what one further call gives on that input."""
        record = RecordedOutputs()
        self._awkward = tuple(map(self.place, inputs))
        try:
            self._seed_call(seed, VERIFIED_CALLS)
            self.record_call(VERIFIED_CALLS - 1, record, partial(self._seed_call, seed, VERIFIED_CALLS))
        finally:
            self._awkward = None
        return record

    def record_draws(self) -> RecordedOutputs:
        """Returns a summary of what calls on one input give with dropout on, each with another seed."""
        listing = DropoutRecorder()
        is_eager = self.config.optimize.is_eager

        def begin(draw: int, record: RecordedOutputs) -> None:
            """Starts an attempt. fp16 takes a step again, until its loss scale has settled."""
            self._seed_call(0, draw)
            for index, generator in enumerate(self._generators):
                generator.manual_seed(draw * len(self._generators) + index)
            if is_eager:
                record.dropout_calls = listing.found = DropoutCalls()

        def draws() -> Iterator[RecordedOutputs]:
            for draw in range(DRAWS + 1):
                record = RecordedOutputs()
                begin(draw, record)
                with listing if is_eager else nullcontext():
                    self.record_call(VERIFIED_CALLS - 1, record, partial(begin, draw, record))
                yield record

        return summarise_draws(islice(draws(), 1, None))  # The first call may compile.

    def _control_randomness(self, module: nn.Module, keeps_dropout: bool) -> None:
        """Switches dropout off in training, and finds the generators that the model holds."""
        if self.training and not keeps_dropout:
            self._dropout = disable_dropout(module)
        attributes = (value for layer in module.modules() for value in vars(layer).values())
        self._generators = [value for value in attributes if isinstance(value, torch.Generator)]

    def _seed_call(self, seed: int, call: int) -> Any:
        """Seeds a call, and returns the device's random state."""
        call_seed = (self.config.seed + VERIFIED_CALLS * seed + call) % 2**32
        if seed == OTHER_TORCH_SEED:  # NumPy and Python then draw what they do with seed 0.
            seed_everything((self.config.seed + call) % 2**32)
        else:
            seed_everything(call_seed)
        torch.manual_seed(call_seed)
        return self.device.random_state()
