"""Models and sources of calls for `replay`, whose times on the fake clock are known."""

import itertools
from pathlib import Path

import torch
from torch import nn

LENGTHS = [2, 4, 4, 8, 8, 16, 16, 32, 32, 64, 64, 128]


class ByLength(nn.Module):
    """A call takes 1 ms for each position in fp32. In any other type it takes 8 ms, and a quarter of that."""

    def __init__(self, new_shape_ms=0.0, wrong_from=None, nan_at=None):
        super().__init__()
        import fake_clock

        self.spend = fake_clock.spend
        self.weight = nn.Parameter(torch.eye(4))
        self.new_shape_ms = new_shape_ms
        self.wrong_from = wrong_from
        self.nan_at = nan_at
        self.shapes = set()

    def forward(self, x):
        positions = x.shape[0] * x.shape[1]
        is_fp32 = x.dtype == torch.float32
        self.spend((positions if is_fp32 else 8 + positions / 4) / 1000)
        if x.shape not in self.shapes:
            self.shapes.add(x.shape)
            self.spend(self.new_shape_ms / 1000)
        output = x @ self.weight
        x.zero_()  # The next pass must get its input back.
        if not is_fp32 and self.wrong_from and positions >= self.wrong_from:
            return -output
        return output * float("nan") if positions == self.nan_at else output


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, attention_mask=None, scale=1.0):
        return self.linear(x) * scale


class TakesList(nn.Module):
    def forward(self, images: list[torch.Tensor]):
        return sum(image.mean() for image in images)


def calls():
    for length in LENGTHS:
        yield torch.randn(1, length, 4)


def endless():
    for number in itertools.count():
        yield torch.randn(1, 1 + number % 100, 4)


def with_batches(batch_size):
    for length in (3, 5, 7):
        yield torch.randn(batch_size, length, 4)


def drawn(batch_size):
    return torch.randn(batch_size, int(torch.randint(2, 50, ())), 4)


def listed():
    return [{"x": torch.randn(count, 3, 4), "attention_mask": torch.ones(count, 3)} for count in (1, 5, 2)]


def of_two_forms():
    for length in (2, 3, 4):
        yield {"x": torch.randn(1, length, 4), "scale": 2.0}
    yield {"scale": 2.0, "x": torch.randn(1, 5, 4)}
    yield {"x": torch.randn(1, 6, 4), "scale": 3.0}


def of_many_forms():
    for scale in range(5):
        yield {"x": torch.randn(1, 2, 4), "scale": scale}


def in_one_buffer():
    buffer = torch.zeros(1, 8, 4)
    for length in (2, 4, 8):
        yield buffer.fill_(length)[:, :length]


def from_a_file():
    for length in Path("lengths.txt").read_text().split():
        yield torch.ones(1, int(length), 4)


def nothing():
    yield from ()


def one_batch():
    return torch.arange(6.0).view(6, 1, 1).expand(6, 3, 4)


def sequences():
    return [(torch.full((length, 4), float(length)), 0) for length in range(1, 11)]


def padded(items):
    return nn.utils.rnn.pad_sequence([x for x, _ in items], batch_first=True), torch.zeros(len(items))
