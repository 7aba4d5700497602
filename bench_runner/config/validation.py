"""Turns a plain config into a typed one, or into a message that names the key and the fix."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from bench_runner.config.choices import InvalidBenchmark
from bench_runner.config.config import Config
from bench_runner.config.keys import builtin_keys, is_free_form, keys_of
from bench_runner.core import tree
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.tree import Tree

_NEVER_SUGGESTED = ("pins", "snapshot", "swept", "helper_keys")  # Planning fills these in.
_MOST_SHOWN_CHARACTERS = 80


def validate(plain: Tree, validated: Tree | None = None) -> Config:
    """Returns the typed config, or raises UsageError. `validated` has typed sections to take in place of plain ones."""
    if tree.may_hold(plain, tree.MISSING):
        for key, value in tree.leaves(plain):
            if value == tree.MISSING:
                raise UsageError(_required(key))
    try:
        return Config.model_validate(plain | (validated or {}))
    except ValidationError as error:
        messages = dict.fromkeys(_explain(details, plain) for details in _all_details(error))
        raise UsageError("\n".join(messages)) from None


class CachingValidator:
    """Validates the configs of a sweep. They have most sections in common, and each of those is validated once."""

    def __init__(self) -> None:
        self._sections: dict[tuple[str, bytes], Any] = {}  # by their names and spellings

    def __call__(self, plain: Tree) -> Config:
        cache_keys = {name: (name, tree.spelling(value)) for name, value in plain.items() if isinstance(value, dict)}
        validated = {name: self._sections[key] for name, key in cache_keys.items() if key in self._sections}
        config = validate(plain, validated)
        for name, key in cache_keys.items():
            if name not in validated:
                self._sections[key] = getattr(config, name)
        return config


def _all_details(error: ValidationError) -> Iterator[Any]:
    """Yields each of pydantic's errors, with those within a benchmark's section in place of that section's."""
    for details in error.errors():
        inner = details.get("ctx", {}).get("error")
        if isinstance(inner, InvalidBenchmark):
            yield from inner.details
        else:
            yield details


def _required(key: str) -> str:
    return f"{key} is required. Add {key}=... to the command."


def _explain(details: ErrorDetails, plain: Tree) -> str:
    """Returns the message for one of pydantic's errors."""
    key = _key_of(details, plain)
    kind = details["type"]
    value = details["input"]
    context = details.get("ctx", {})
    if kind == "extra_forbidden":
        return unknown_key(key, value, plain)
    if kind == "missing":
        return _required(key)
    if kind == "literal_error":
        choices = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return f"{key}={_show(value)} is not valid. {nearest(str(value), choices)}"
    if kind == "value_error":
        reason = str(context["error"])
        if isinstance(value, dict) and _is_whole_sentence(reason, key):
            return f"{reason}."
    else:
        reason = details["msg"].replace("Input", "it")
    return f"{key}={_show(value)} is not valid: {reason.rstrip('.')}."


def _key_of(details: ErrorDetails, plain: Tree) -> str:
    """Returns the key that an error is about, as the user would write it."""
    parts = [str(part) for part in details["loc"]]
    if is_free_form(".".join(parts)):
        parts = parts[:3]  # pydantic adds the types that it tried
    elif parts[:1] == ["launcher"]:
        parts = parts[:2]
    if parts[:2] == ["model", "input"] and not isinstance(tree.get(plain, "model.input.0"), list | dict):
        del parts[2:3]  # the place in a list that the user did not write
    return ".".join(parts)


def _is_whole_sentence(reason: str, section: str) -> bool:
    """Returns whether a validator's reason stands alone: it starts with a capital, or with a key of its section."""
    return reason[0].islower() == reason.startswith(section)


def unknown_key(key: str, value: Any, plain: Tree) -> str:
    """Returns the message for a key that does not exist, with what the user may have meant."""
    while isinstance(value, dict) and len(value) == 1:  # `timng.warmup=1` made a section on the way
        name, value = next(iter(value.items()))
        key = f"{key}.{name}"
    if key.partition(".")[0] == "experiment":
        return f"Unknown key {key}. An experiment's file must have `# @package _global_` as its very first line."
    if key == "data.path":
        return "data.path needs a kind of data. Add data=image_folder, segmentation_folder, zip, hdf5 or stems."
    if key.startswith("launcher.") and tree.get(plain, "launcher.kind") == "local":
        return f"{key} has no effect on this machine. To submit to a cluster, add launcher=slurm."
    return f"Unknown key {key}. {_suggestion(key, plain)}"


def _suggestion(key: str, plain: Tree) -> str:
    """Returns the sentences that offer known keys in place of an unknown one."""
    benchmark_keys = [candidate for candidate in builtin_keys().all if candidate.startswith("suite.")]
    candidates = dict.fromkeys([*keys_of(plain).all, *benchmark_keys])
    known = [candidate for candidate in candidates if candidate not in _NEVER_SUGGESTED]

    section, _, name = key.rpartition(".")
    same_name = [candidate for candidate in known if candidate.endswith(f".{name}")]
    if same_name and not section:
        return f"Did you mean {' or '.join(same_name)}?"
    siblings = [candidate for candidate in known if candidate.rpartition(".")[0] == section]
    hint = nearest(key, siblings or known, most_listed=12)
    if section == "launcher":
        hint += f" For any other sbatch option, write +launcher.additional_parameters.{name}=..."
    if f"{section}.kwargs" in known:
        hint += f" To pass an argument to the model, write +{section}.kwargs.{name}=..."
    return hint


def _show(value: Any) -> str:
    """Returns a value as it would be typed, cut short if it is long."""
    text = value if isinstance(value, str) else json.dumps(value, default=str, separators=(",", ":"))
    if len(text) > _MOST_SHOWN_CHARACTERS:
        return text[: _MOST_SHOWN_CHARACTERS - len("...")] + "..."
    return text
