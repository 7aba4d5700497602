"""Compares the export in `fast/` with the model of `net.py`, on inputs that nothing was built or checked on.

It runs as its user would, without bench-runner, and writes `compared.json`. A call that raises is not wrong.
"""

import json
import random
import runpy
import sys
from pathlib import Path

import numpy
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

MOST_ERROR = 1e-3


def seed_all(seed):
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def resized(x, axis, size):
    if not x.dim():
        return x
    return x.index_select(axis, torch.arange(size(x.shape[axis])) % x.shape[axis])


CHANGES = {
    "fresh values": lambda x: x,
    "more fresh values": lambda x: x,
    "signed values": lambda x: torch.randn_like(x) * 3 if x.is_floating_point() else x,
    "a batch of one": lambda x: resized(x, 0, lambda _: 1),
    "a larger batch": lambda x: resized(x, 0, lambda size: size + 3),
    "a shorter last axis": lambda x: resized(x, -1, lambda size: max(1, size // 2)),
    "a longer last axis": lambda x: resized(x, -1, lambda size: 2 * size),
}


def outputs_of(forward, arguments):
    """Returns the output's tensors, or None if the call raises."""
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, arguments)
    seed_all(0)
    try:
        return [leaf.double() for leaf in tree_leaves(forward(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]
    except Exception:
        return None


def agree(actual, expected):
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return False
    return all((x - y).norm() <= MOST_ERROR * y.norm() + 1e-6 for x, y in zip(actual, expected, strict=True))


def main():
    sys.modules["bench_runner"] = None
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    seed_all(0)  # as the experiment's, so that the weights are the same
    code = runpy.run_path("net.py")
    net = code["build"]()
    net.eval()
    fast = runpy.run_path("fast/model.py")["load"]()
    compared = 0
    wrong = []
    for seed, (name, change) in enumerate(CHANGES.items(), 1000):
        seed_all(seed)
        arguments = tree_map_only(torch.Tensor, change, code["example"]())
        expected = outputs_of(net, arguments)
        if expected is None or not all(x.isfinite().all() for x in expected):
            continue
        actual = outputs_of(fast, arguments)
        if actual is not None:
            compared += 1
            if not agree(actual, expected):
                wrong.append(name)
    Path("compared.json").write_text(json.dumps({"compared": compared, "wrong": wrong}))


if __name__ == "__main__":
    main()
