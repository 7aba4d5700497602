"""Turns a plain config into a typed one, or into a message that names the key and the fix."""

import json
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from bench_runner.config.choices import WithinBenchmark
from bench_runner.config.config import Config
from bench_runner.config.keys import is_free_form, keys_of, own_keys
from bench_runner.core import tree
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.tree import Tree


def validate(plain: Tree, typed: Tree | None = None) -> Config:
    """`typed` has those of its sections that were validated before."""
    for key, value in tree.leaves(plain) if tree.may_hold(plain, tree.MISSING) else ():
        if value == tree.MISSING:
            raise UsageError(f"{key} is required. Add {key}=... to the command.")
    try:
        return Config.model_validate(plain | typed if typed else plain)
    except ValidationError as error:
        messages = dict.fromkeys(_explain(details, plain) for outer in error.errors() for details in _within(outer))
        raise UsageError("\n".join(messages)) from None


class Validator:
    """For a sweep, whose experiments have most sections in common. Each of those is validated once."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, bytes], Any] = {}

    def __call__(self, plain: Tree) -> Config:
        sections = [(name, tree.spelling(value)) for name, value in plain.items() if isinstance(value, dict)]
        typed = {one[0]: self._known[one] for one in sections if one in self._known}
        config = validate(plain, typed)
        self._known.update((one, getattr(config, one[0])) for one in sections if one[0] not in typed)
        return config


def _within(details: ErrorDetails) -> list[Any]:
    error = details.get("ctx", {}).get("error")
    return error.details if isinstance(error, WithinBenchmark) else [details]


def _explain(details: ErrorDetails, plain: Tree) -> str:
    parts = [str(part) for part in details["loc"]]
    if is_free_form(".".join(parts)):
        parts = parts[:3]  # pydantic adds the types that it tried
    elif parts[:1] == ["launcher"]:
        parts = parts[:2]
    if parts[:2] == ["model", "input"] and not isinstance(tree.get(plain, "model.input.0"), list | dict):
        del parts[2:3]  # the place in a list that the user did not write
    key, kind, value = ".".join(parts), details["type"], details["input"]
    context = details.get("ctx", {})
    if kind == "extra_forbidden":
        return _unknown_key(key, value, plain)
    if kind == "missing":
        return f"{key} is required. Add {key}=... to the command."
    if kind == "literal_error":
        choices = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return f"{key}={_show(value)} is not valid. {nearest(str(value), choices)}"
    reason = str(context["error"]) if kind == "value_error" else details["msg"].replace("Input", "it")
    if kind == "value_error" and isinstance(value, dict) and reason[0].islower() == reason.startswith(key):
        return f"{reason}."
    return f"{key}={_show(value)} is not valid: {reason.rstrip('.')}."


def _unknown_key(key: str, value: Any, plain: Tree) -> str:
    while isinstance(value, dict) and len(value) == 1:  # `timng.warmup=1` made a section on the way
        name, value = next(iter(value.items()))
        key = f"{key}.{name}"
    section, _, name = key.rpartition(".")
    if key.partition(".")[0] == "experiment":
        return f"Unknown key {key}. An experiment's file must have `# @package _global_` as its very first line."
    if key == "data.path":
        return "data.path needs a kind of data. Add data=image_folder, segmentation_folder, zip, hdf5 or stems."
    if key.startswith("launcher.") and tree.get(plain, "launcher.kind") == "local":
        return f"{key} has no effect on this machine. To submit to a cluster, add launcher=slurm."
    of_benchmarks = [candidate for candidate in own_keys().all if candidate.startswith("suite.")]
    known = [
        one for one in dict.fromkeys([*keys_of(plain).all, *of_benchmarks]) if one not in ("pins", "snapshot", "swept")
    ]
    siblings = [candidate for candidate in known if candidate.rpartition(".")[0] == section]
    same_name = [candidate for candidate in known if candidate.endswith(f".{name}")]
    if same_name and not section:
        return f"Unknown key {key}. Did you mean {' or '.join(same_name)}?"
    hint = nearest(key, siblings or known, most_listed=12)
    if section == "launcher":
        hint += f" For any other sbatch option, write +launcher.additional_parameters.{name}=..."
    if f"{section}.kwargs" in known:
        hint += f" To pass an argument to the model, write +{section}.kwargs.{name}=..."
    return f"Unknown key {key}. {hint}"


def _show(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=str, separators=(",", ":"))
    return text if len(text) <= 80 else text[:77] + "..."
