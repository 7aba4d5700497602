"""Samples models from a clone of jansel/pytorch-jit-paritybench, and writes each as the file that a user would have.

Nothing here uses bench-runner. The models' code is other people's, so it runs only in a child with a time limit.
"""

import ast
import multiprocessing
import os
import random
import re
import runpy
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy
import torch
import torch._dynamo  # which each child would import for its dispatch mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

_TIME_LIMIT_S = 20
_REACHES_OUT = re.compile(
    r"urllib|urlopen|urlretrieve|requests\.|socket|load_url|from_url|download|\bhub\.|from_pretrained|wget|gdown"
    r"|pretrained\s*=\s*True|subprocess|os\.system"
)
# The clone's files get these names from its own test harness, which needs TensorFlow and a GPU.
_PRELUDE = """import abc, collections, copy, enum, functools, inspect, itertools, logging, math, numbers, random, re
import string, time, types, typing, warnings
from functools import wraps

import numpy
import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import Module, MSELoss, ReLU

xrange = range


class _mock_config(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


class _Activation(ReLU):
    expansion = 1


def _mock_layer(in_features=None, out_features=None, *args, **kwargs):
    if in_features and out_features:
        return torch.nn.Linear(in_features, out_features, **kwargs)
    return _Activation()
"""
_END_OF_HARNESS = "wraps = functools.wraps\n"
_ENDING = """

def build():
    args, kwargs = ({init})()
    return {name}(*args, **kwargs)


def example():
    args, kwargs = ({forward})()
    return tuple(args), kwargs
"""


def candidates(clone: Path, seed: int) -> Iterator[tuple[str, str]]:
    """Yields names and sources: from each project, in a seeded order, one of its test cases at random."""
    files = sorted((clone / "generated").glob("test_*.py"))
    random.Random(seed).shuffle(files)
    for file in files:
        text = file.read_text(encoding="utf-8", errors="replace").partition(_END_OF_HARNESS)[2]
        if "TESTCASES = [" not in text or _REACHES_OUT.search(text):
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                statements = ast.parse(text).body
        except SyntaxError:
            continue
        place = max(index for index, statement in enumerate(statements) if "TESTCASES" in _bound_by(statement))
        cases = statements[place].value.elts
        if cases:
            case = random.Random(f"{seed} {file.name}").choice(cases)
            name, init, forward, _ = map(ast.unparse, case.elts)
            code = "\n\n\n".join(map(ast.unparse, _needed_by(case, statements[:place])))
            ending = _ENDING.format(name=name, init=init, forward=forward)
            yield f"{file.stem.removeprefix('test_')}.{name}", f"{_PRELUDE}\n\n{code}\n{ending}"


def _needed_by(case: ast.expr, statements: list[ast.stmt]) -> list[ast.stmt]:
    """Returns the statements that define what the case names, and what those name in turn."""
    statements = [each for each in statements if getattr(each, "module", None) != "_paritybench_helpers"]
    bound = list(map(_bound_by, statements))
    names = _named_in(case)
    needed: set[int] = set()
    while found := {index for index, defined in enumerate(bound) if defined & names} - needed:
        needed |= found
        names = names.union(*(_named_in(statements[index]) for index in found))
    return [statements[index] for index in sorted(needed)]


def _named_in(node: ast.AST) -> set[str]:
    """Returns the names that the code reads, without the local variables of its functions."""
    if isinstance(node, ast.Name):
        return {node.id}
    names = set().union(*map(_named_in, ast.iter_child_nodes(node)))
    if isinstance(node, ast.FunctionDef):
        inner = [part for statement in node.body for part in ast.walk(statement)]
        names -= {part.id for part in inner if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
        names -= {part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)}
        names |= _named_in(node.args)
    return names


def _bound_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.Assign):
        return set().union(*map(_named_in, statement.targets))
    return set()


def eligible_batch_size(file: Path, most_flops: float) -> int | None:
    """Returns the length of the example's first tensor if the model is eligible, and else None.

    It is eligible if it imports, has weights, takes a tensor, and in eager eval mode returns tensors of finite numbers
    within `most_flops`. Memory that it never initialises holds NaN meanwhile, or chance would decide.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    batch_size = context.Value("i", 0, lock=False)
    child = context.Process(target=_try_eagerly, args=(file, most_flops, batch_size))
    child.start()
    child.join(_TIME_LIMIT_S)
    child.kill()
    child.join()
    return batch_size.value or None


def _try_eagerly(file: Path, most_flops: float, batch_size) -> None:
    os.chdir(file.parent)
    with Path("eager.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(1)
    seed_all(0)
    code = runpy.run_path(str(file))
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    model = code["build"]()
    model.eval()
    args, kwargs = code["example"]()
    lengths = [len(x) for x in tensors_of((args, kwargs)) if x.dim()]
    with torch.no_grad(), _Counting(most_flops):
        outputs = [x for x in tensors_of(model(*args, **kwargs)) if x.numel()]
    has_weights = any(weight.numel() for weight in model.parameters())
    if has_weights and lengths and outputs and all(x.isfinite().all() for x in outputs):
        batch_size.value = lengths[0]


class _Counting(TorchDispatchMode):
    """Raises once the convolutions and matrix products have taken too many operations."""

    def __init__(self, most_flops: float) -> None:
        super().__init__()
        self._left = most_flops

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        count = flop_registry.get(getattr(operator, "overloadpacket", None))
        if count:
            self._left -= count(*args, **kwargs or {}, out_val=result)
        if self._left < 0:
            raise OverflowError("The model is too large for the sample.")
        return result


def seed_all(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def tensors_of(value) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
