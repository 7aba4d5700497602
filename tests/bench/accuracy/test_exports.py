"""Whether an export can differ from eager PyTorch without saying so."""

from collections import Counter
from itertools import count

import pytest

from tests.handover.differential import differences, each_mode
from tests.handover.generated import BLOCKS, blocks_for

pytestmark = pytest.mark.benchmark
CASES, PER_MODEL = 500, 32


@each_mode
def test_no_generated_case_differs_silently(sweep, cli, warm_compiler, row, mode):
    counts, silent, refused, tried = Counter(), [], [], set()
    for seed in count():
        if counts.total() >= CASES and tried == set(BLOCKS):
            break
        tried.update(blocks := blocks_for(seed))
        found = differences(sweep, cli, mode, blocks, range(seed * PER_MODEL, (seed + 1) * PER_MODEL), f"out{seed}")
        print(mode, blocks, found, flush=True)
        counts.update(found.get("counts", {}))
        silent += found.get("silent", [])
        refused += [found["refused"]] if "refused" in found else []
    text = f"{counts['fast']} in `{mode}`, {counts['original']} in the original, {counts['raised']} raised"
    row(f"`{mode}`: {counts.total()} cases on {seed - len(refused)} models, and {len(refused)} models refused", text)
    row(f"`{mode}`: silent differences", len(silent), "0", not silent)
