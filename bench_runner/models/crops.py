"""The part of an image that a model is shown. Sizes are (width, height), and boxes (left, top, right, bottom)."""

import math
import random

Box = tuple[float, float, float, float]
Size = tuple[int, int]

_ASPECTS = (3 / 4, 4 / 3)
_ATTEMPTS = 10


def random_box(size: Size, output: Size, least_area: float, chance: random.Random) -> Box:
    """A share of the area from `least_area` to all, up to a third wider or taller than the output."""
    width, height = size
    for _ in range(_ATTEMPTS):
        area = width * height * chance.uniform(least_area, 1)
        aspect = output[0] / output[1] * math.exp(chance.uniform(*map(math.log, _ASPECTS)))
        own_width, own_height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < own_width <= width and 0 < own_height <= height:
            left, top = chance.randint(0, width - own_width), chance.randint(0, height - own_height)
            return left, top, left + own_width, top + own_height
    return centre_box(size, output, 1.0)


def centre_box(size: Size, output: Size, share: float) -> Box:
    """That share of the sides of the largest box that has the output's shape."""
    scale = share * min(size[0] / output[0], size[1] / output[1])
    left, top = (max(0.0, (whole - scale * own) / 2) for whole, own in zip(size, output, strict=True))
    return left, top, size[0] - left, size[1] - top
