"""Lists the keys of the typed config for completion. That takes too long for a keystroke, so keys.json holds them."""

import json
import re
from collections.abc import Iterable
from typing import get_args

from bench_runner.config.keys import Keys, choices_of
from bench_runner.config.registry import REGISTRIES
from bench_runner.config.roles import Role
from bench_runner.core import tree

_COMMON = Keys(())


def keys_file_text() -> str:
    """Returns what keys.json is to hold: the keys of every config, and those of each built-in plug-in."""
    plugins = {
        section: {
            "tag": registry.tag,
            "entry_points": registry.group,
            "keys": {name: plugin_keys(section, name) for name in registry.builtin},
        }
        for section, registry in REGISTRIES.items()
    }
    text = json.dumps({"common": _with_values(_COMMON, _COMMON.all), "plugins": plugins}, indent=1)
    return re.sub(r"\[[^]]+\]", lambda values: " ".join(values[0].split()), text)  # one line for each key


def plugin_keys(section: str, name: str) -> dict[str, list[str]]:
    keys = Keys([(section, name)])
    return _with_values(keys, [key for key in keys.all if key.startswith(f"{section}.")])


def _with_values(keys: Keys, names: Iterable[str]) -> dict[str, list[str]]:
    """Returns those of `names` that a user sets, each with the values that it takes, if they are few."""
    filled_in = (*keys.having(Role.FILLED_IN), "baseline.resolved")
    sections = {key.rpartition(".")[0] for key in keys.all}
    values = {}
    for key in names:
        if key not in sections and key not in REGISTRIES and not tree.is_under(key, filled_in):
            annotation = keys.fields[key].annotation
            if bool in (annotation, *get_args(annotation)):
                values[key] = ["true", "false"]
            else:
                values[key] = [str(choice) for choice in choices_of(annotation)]
    if "device" in values:
        values["device"] = ["auto", "cpu", "cuda"]
    return values
