"""Whether an export can differ from eager PyTorch without saying so."""

from collections import Counter
from itertools import count

import pytest

from tests.exporting.differential import differences, each_mode
from tests.exporting.generated import BLOCKS, blocks_for

pytestmark = pytest.mark.benchmark
CASES, PER_MODEL = 500, 32


@each_mode
def test_no_generated_case_differs_silently(sweep, cli, warm_compiler, row, mode):
    counts, silent, refused, tried, alone = Counter(), [], [], set(), []
    models = map(blocks_for, count())
    for number in count():
        if counts.total() >= CASES and tried == set(BLOCKS) and not alone:
            break
        tried.update(blocks := [alone.pop()] if alone else next(models))
        seeds = range(number * PER_MODEL, (number + 1) * PER_MODEL)
        found = differences(sweep, cli, mode, blocks, seeds, f"out{number}")
        counts.update(found.get("counts", {}))
        silent += found.get("silent", [])
        if "refused" in found:  # One block must not hide the others.
            alone += blocks * (len(blocks) > 1)
            refused += [found["refused"]] * (len(blocks) == 1)
    print(*refused, *silent, sep="\n")
    text = f"{counts['fast']} in `{mode}`, {counts['original']} in the original, {counts['raised']} raised"
    row(f"`{mode}`: {counts.total()} cases, with {len(refused)} of {len(BLOCKS)} blocks refused", text)
    row(f"`{mode}`: silent differences", len(silent), "0", not silent)
