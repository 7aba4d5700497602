"""The `validate` benchmark."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from bench_runner.benchmarks.benchmark import Benchmark, Setup
from bench_runner.benchmarks.feed import Feed, wanted_by
from bench_runner.benchmarks.scores import overlap_counts, sdr_db
from bench_runner.benchmarks.spec import ValidateSpec
from bench_runner.benchmarks.track_passes import TrackPasses
from bench_runner.core.columns import Figures
from bench_runner.devices import ranks
from bench_runner.models.spec import MODELS_OWN_LOSS
from bench_runner.models.tasks import IGNORED_LABEL
from bench_runner.models.training.objective import Objective, needs_target
from bench_runner.portable.outputs import main_output
from bench_runner.protocol import Samples
from bench_runner.separation.stems import Stems, Track, targets_of
from bench_runner.status import DataError, Unsupported


class Validation(Benchmark):
    """Goes once through this rank's share of the data. Reading and scoring are not timed.

    Until `settle`, each step takes one example again, so that the pass itself is warm.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = self.load_model()
        if self.config.model.loss == MODELS_OWN_LOSS and needs_target(self.model):
            raise Unsupported("validate needs a model that can be called without its target.")
        loss = self.config.model.loss
        if loss == MODELS_OWN_LOSS:  # That would take another forward pass, and gives no output to score.
            loss = None
        if loss is None:
            self.model.task.loss_name = "l1"
        self.objective = Objective(self.model, loss, self.generator)
        self.tally: dict[str, Any] = {}
        self._sums: dict[str, float] = defaultdict(float)
        self._examples: Iterator[Any] | None = None
        self._example: Any = None
        self._is_finite = True

    @abstractmethod
    def examples(self) -> Iterator[Any]:
        """Returns this rank's share of the data, with one example for each step."""

    @abstractmethod
    def score(self) -> None:
        """Adds the last step's output to the tally."""

    def let_go_of_module(self) -> None:
        """Drops the module once a traced or compiled program holds the weights, or they could count twice."""
        if self.eager_module is None:
            self.model = self.model.without_module()

    def settle(self) -> None:
        self._examples = self.examples()

    def sample(self, count: int) -> Samples:
        """Times that many steps, or fewer at the data's end."""
        if self._examples is None:
            return super().sample(count)
        seconds = []
        for example in islice(self._examples, count):
            self._example = example
            seconds += super().sample(1)["step"]
            self.score()
        return {"step": seconds}

    def add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self._sums[name] += amount

    def add_loss(self, output: Any, target: Tensor, weight: int) -> None:
        self.objective.target = target
        loss = 0.0
        if weight:
            loss = float(self.objective(lambda: output, ()))
        self._is_finite &= math.isfinite(loss)
        self.add(loss=loss * weight, loss_weight=weight)

    def recent_loss(self) -> float | None:
        if self._sums["loss_weight"]:
            return self._sums["loss"] / self._sums["loss_weight"]
        return None

    def figures(self) -> Figures:
        return super().figures() | {"tally": self.tally | self._sums}

    def problem(self) -> str | None:
        if self._is_finite:
            return None
        return "The loss is NaN or infinite."


class TrackValidation(Validation):
    """Timed: separating one track, as in `track`."""

    options: ValidateSpec

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assert self.model.audio is not None
        if not self.options.split and not self.config.optimize.is_eager:
            raise Unsupported("This mode needs one length, and with suite.validate.split=false each track has its own.")
        example = self.model.make_tensor(self.model.inputs[0], 1, self.settle_chunk(self.model), self.generator)
        data = Feed(self, self.model, wanted_by(self, self.model, (example,), is_training=False)).loader.source
        if not isinstance(data, Stems):
            raise Unsupported("Validating a separation model needs whole tracks. Use data=stems.")
        self._data = data
        self._tracks = data.tracks[ranks.rank() :: ranks.count()]  # this rank's
        self.facts.update(data_items=len(data.tracks), workers=None)
        self.work_sizes["steps"] = len(self._tracks)
        self.convert(self.model.module)
        # In chunks the peak is that of one batch. A whole track's is that of the longest.
        longest = max(self._tracks or data.tracks, key=lambda track: track.length)
        length = self._length_of(longest)
        if self.options.split:
            length = min(length, example.shape[-1] * self.batch_size)
        self._example = self._load(longest, length)
        self._passes = TrackPasses(self, self.model, self.options, length)
        self._stems: Tensor | None = None
        self.let_go_of_module()

    def _length_of(self, track: Track) -> int:
        return min(track.length, self.options.max_length or track.length)

    def _load(self, track: Track, length: int) -> tuple[Track, Tensor, Tensor]:
        """Returns the track with its stems and their mix."""
        stems = self._data.segment(track, 0, length)
        return track, stems, torch.from_numpy(stems.numpy().sum(0))  # by numpy, so that the peak leaves it out

    def examples(self) -> Iterator[Any]:
        for track in self._tracks:
            length = self._length_of(track)
            if not self.options.split:
                self._passes = TrackPasses(self, self.model, self.options, length)
            yield self._load(track, length)

    def step(self) -> None:
        self._stems = None
        self._stems = self._passes.separate(self._example[2])

    def score(self) -> None:
        assert self._stems is not None and self.model.audio is not None
        track, stems, mix = self._example
        references = targets_of(stems, self._data.routing)
        estimates = self._stems if self._stems.dim() == 3 else self._stems[None]
        if len(estimates) != len(references):
            raise DataError(
                f"The model gives {len(estimates)} sources, and the data {len(references)}. Set data.sources."
            )
        self.add_loss(estimates[None], references[None], 1)
        if self._is_finite:
            by_source = dict(zip(self._data.outputs, sdr_db(references, estimates), strict=True))
            self.tally.setdefault("sdr", {})[track.name] = by_source
        self.add(items=1, cut_tracks=track.length > mix.shape[-1], audio_s=mix.shape[-1] / self.model.audio.sample_rate)


class BatchValidation(Validation):
    """Timed: copying one batch to the device, and the forward pass."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        workload = self.make_workload(self.model)
        self._noise = workload.example.tensors
        self._feed = Feed(self, self.model, wanted_by(self, self.model, self._noise, is_training=False))
        if self._feed.loader.schedule is None and ranks.count() > 1:
            raise Unsupported("Sharing validation out among ranks needs a data set with indices.")
        self.work_sizes["steps"] = self._feed.loader.batches
        self.convert(self.model.module)
        self._forward = self.optimize(self.model.module, workload).forward
        self.let_go_of_module()

    def examples(self) -> Iterator[Any]:
        self._feed.start(self._feed.loader.epoch(0), on_device=False)
        return iter(self._feed.next, None)

    def step(self) -> None:
        self._output = None
        if self._example is None:
            self._output = self._forward(*self._noise)
            return
        self._tensors = self._feed.to_device(self._example.content)
        inputs = [self._feed.as_floats(self._tensors[0]), *self._tensors[1 : len(self._noise)]]
        missing = 0 if self.config.optimize.is_eager else self.batch_size - len(inputs[0])
        if missing > 0:
            inputs = [torch.cat([x, x[:1].expand(missing, *x.shape[1:])]) for x in inputs]  # It takes one shape only.
        self._output = self._forward(*map(self.place, inputs))

    def release(self) -> None:
        self._output = None

    def _check_classes(self, count: int) -> None:
        """Raises if classes go by their folders' order, and the model has another number of them."""
        folders = getattr(self._feed.loader.source, "sorted_classes", None)
        if folders not in (None, count):
            raise DataError(
                f"The data has {folders} classes and the model {count}, so their order does not say which is which. "
                f"Name the folders as the model names its classes, or build it with model.num_classes={folders}."
            )

    def score(self) -> None:
        if len(self._tensors) <= len(self._noise):
            raise DataError("validate needs a target in each batch, after the model's inputs.")
        task = self.config.model.task_name
        target = self._tensors[len(self._noise)]
        if not target.is_floating_point():
            target = target.long()
        output = tree_map_only(Tensor, lambda x: x[: len(target)] if x.dim() else x, self._output)
        main = main_output(output, self.model.output_key)
        weight = len(target)
        if task == "segmentation":
            weight = int((target != IGNORED_LABEL).sum())
        self.add_loss(output, target, weight)
        self.add(items=len(target))
        if task == "classification":
            self._check_classes(main.shape[1])
            self.add(right=int((main.argmax(1) == target).sum()))
        elif task == "segmentation":
            so_far = torch.tensor(self.tally.get("overlaps", 0))
            self.tally["overlaps"] = (so_far + overlap_counts(main, target).cpu()).tolist()


def build(setup: Setup) -> Benchmark:
    if setup.config.model.task_name == "separation":
        return TrackValidation(setup)
    return BatchValidation(setup)
