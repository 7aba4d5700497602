"""The part of an image that a model is shown. Sizes are (width, height), and boxes (left, top, right, bottom)."""

import math
import random

Box = tuple[float, float, float, float]
Size = tuple[int, int]

_ASPECTS = (3 / 4, 4 / 3)
_ATTEMPTS = 10


def random_box(size: Size, output: Size, least_area: float, rng: random.Random) -> Box:
    """A random box with at least `least_area` of the image's area, up to a third wider or taller than the output."""
    width, height = size
    for _ in range(_ATTEMPTS):
        area = width * height * rng.uniform(least_area, 1)
        aspect = output[0] / output[1] * math.exp(rng.uniform(*map(math.log, _ASPECTS)))
        box_width = round(math.sqrt(area * aspect))
        box_height = round(math.sqrt(area / aspect))
        if 0 < box_width <= width and 0 < box_height <= height:
            left = rng.randint(0, width - box_width)
            top = rng.randint(0, height - box_height)
            return left, top, left + box_width, top + box_height
    return centre_box(size, output, 1.0)


def centre_box(size: Size, output: Size, share: float) -> Box:
    """The largest central box that has the output's shape, with its width and height scaled by `share`."""
    width, height = size
    scale = share * min(width / output[0], height / output[1])
    left = max(0.0, (width - scale * output[0]) / 2)
    top = max(0.0, (height - scale * output[1]) / 2)
    return left, top, width - left, height - top
