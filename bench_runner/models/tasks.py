"""Tasks: what a model's inputs and targets look like, and its loss. Losses are computed in fp32."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

IGNORED_LABEL = 255
_IGNORED_SHARE = 0.05
AUDIO_LEVEL = 0.1  # the deviation of a typical music signal
_DISTANCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "l1": functional.l1_loss,
    "mse": functional.mse_loss,
}


class ModelTask(ABC):
    """What a model does. It makes the model's synthetic inputs and targets, and computes its loss."""

    def __init__(self, loss: str | None = None, num_classes: int | None = None) -> None:
        self.loss_name = loss or "l1"
        self.num_classes = num_classes

    def noise(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        return torch.randn(shape, generator=generator)

    @abstractmethod
    def make_target(self, x: Tensor, output: Tensor, generator: torch.Generator) -> Tensor:
        """A target on the CPU for a model that turned `x` into `output`."""

    @abstractmethod
    def loss(self, output: Tensor, target: Tensor) -> Tensor: ...

    def expected_output(self, x: Tensor) -> Tensor:
        """A stand-in with the output's shape, for a model that cannot be called without a target."""
        raise ValueError("This model needs its target in advance. Describe it, such as model.labels='[batch,10]'.")

    def _meta_logits(self, x: Tensor, *sizes: int) -> Tensor:
        """Logits without values, of the shape (batch, classes, *sizes)."""
        if not self.num_classes:
            raise ValueError("This model needs its labels in advance. Set model.num_classes.")
        return torch.empty(len(x), self.num_classes, *sizes, device="meta")

    def _count_classes(self, output: Tensor, axes: int, layout: str) -> int:
        """The number of classes to draw labels from. Raises unless the output has that many axes and classes."""
        if output.dim() != axes:
            raise ValueError(
                f"This task needs an output of shape {layout}, and the model's is {list(output.shape)}. "
                "Check model.task."
            )
        if self.num_classes and self.num_classes > output.shape[1]:
            raise ValueError(f"model.num_classes is {self.num_classes}, but the model has {output.shape[1]}.")
        return self.num_classes or output.shape[1]


class Classification(ModelTask):
    """A label for each item."""

    def expected_output(self, x: Tensor) -> Tensor:
        return self._meta_logits(x)

    def make_target(self, x: Tensor, output: Tensor, generator: torch.Generator) -> Tensor:
        classes = self._count_classes(output, 2, "[batch, classes]")
        return torch.randint(classes, output.shape[:1], generator=generator)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        # 255 is not ignored here: among ImageNet's thousand classes it is a real one.
        return functional.cross_entropy(output.float(), target)


class Segmentation(ModelTask):
    """A label for each pixel, of which a few are to be ignored."""

    def expected_output(self, x: Tensor) -> Tensor:
        return self._meta_logits(x, *x.shape[-2:])

    def make_target(self, x: Tensor, output: Tensor, generator: torch.Generator) -> Tensor:
        shape = (output.shape[0], *x.shape[-2:])
        classes = self._count_classes(output, 4, "[batch, classes, height, width]")
        labels = torch.randint(classes, shape, generator=generator)
        ignored = torch.rand(shape, generator=generator) < _IGNORED_SHARE
        ignored[:, 0, 0] = False  # The mean over no pixels is NaN.
        return labels.masked_fill_(ignored, IGNORED_LABEL)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return functional.cross_entropy(resized_to_labels(output.float(), target), target, ignore_index=IGNORED_LABEL)


class Tokens(ModelTask):
    """A label for each token, whose scores are the last axis."""

    def make_target(self, x: Tensor, output: Tensor, generator: torch.Generator) -> Tensor:
        classes = self._count_classes(output.movedim(-1, 1), 3, "[batch, tokens, classes]")
        return torch.randint(classes, output.shape[:-1], generator=generator)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return functional.cross_entropy(output.flatten(0, -2).float(), target.flatten())


class Separation(ModelTask):
    """A waveform for each source. The loss is taken on the middle part that output and target share."""

    def noise(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        return super().noise(shape, generator).mul_(AUDIO_LEVEL)

    def make_target(self, x: Tensor, output: Tensor, generator: torch.Generator) -> Tensor:
        return self.noise((*output.shape[:-1], x.shape[-1]), generator)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        if output.dim() == 3 and target.dim() == 4 and target.shape[1] == 1:  # one source, with no axis for it
            target = target[:, 0]
        if output.shape[:-1] != target.shape[:-1]:  # which would be broadcast
            raise ValueError(
                f"The model gives {list(output.shape)} and the data {list(target.shape)}. Set data.sources."
            )
        length = min(output.shape[-1], target.shape[-1])
        return _DISTANCES[self.loss_name](centre_trim(output, length).float(), centre_trim(target, length))


class Generic(ModelTask):
    """Nothing is known of the output, so the loss is its distance from 1.

    From 0, weights would decay into denormal numbers, which are many times slower on a CPU.
    """

    def make_target(self, x: Tensor, output: Tensor, generator: torch.Generator) -> Tensor:
        return torch.ones(())

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        if output.is_complex():
            output = torch.view_as_real(output)
        output = output.float()
        if target.numel() == output.numel():
            target = target.reshape(output.shape)
        return _DISTANCES[self.loss_name](output, target.expand_as(output))


TASKS: dict[str, type[ModelTask]] = {
    "classification": Classification,
    "segmentation": Segmentation,
    "separation": Separation,
    "tokens": Tokens,
    "generic": Generic,
}


def resized_to_labels(logits: Tensor, labels: Tensor) -> Tensor:
    """The logits at the labels' height and width."""
    if logits.shape[-2:] == labels.shape[-2:]:
        return logits
    return functional.interpolate(logits.float(), labels.shape[-2:], mode="bilinear", align_corners=False)


def centre_trim(signal: Tensor, length: int) -> Tensor:
    """The middle `length` samples of a signal."""
    extra = signal.shape[-1] - length
    if extra:
        return signal.narrow(-1, extra // 2, length)
    return signal
