"""Clears what planning filled into a stored config, where an override changes what it came from."""

from pathlib import PurePath

from bench_runner.config.keys import keys_of
from bench_runner.config.labels import replaying_benchmarks
from bench_runner.core import tree
from bench_runner.core.tree import Tree

_NAMES_ANOTHER_MODEL = {"model", "model.config", "model.name"}
_SHAPE_THE_CALLS = ("model", "data", "verify.input", "suite", "batch_size", "chunk_size", "seed")


def forget_derived(plain: Tree, stored: Tree, changed: tuple[str, ...]) -> None:
    """Clears the keys of `plain`, a copy of `stored`, that planning derived from the `changed` keys."""
    for key, origins in keys_of(plain).derived.items():
        if any(tree.is_under(changed_key, origins) for changed_key in changed) and tree.has(plain, key):
            tree.put(plain, key, None)
    if _NAMES_ANOTHER_MODEL.intersection(changed):
        if stored["chunk_size"] == stored["model"].get("default_chunk_size"):
            plain["chunk_size"] = None
        if "model" not in changed:  # which has replaced the whole section
            plain["model"]["default_chunk_size"] = None
            if _has_default_label(stored["model"]):
                plain["model"]["label"] = None
    _forget_in_model(plain["model"], stored["model"], set(changed))
    plain["pins"] = {
        key: pin for key, pin in stored["pins"].items() if tree.get(plain, key) and not tree.is_under(key, changed)
    }
    if "suite" in changed and bool(replaying_benchmarks(plain)) != bool(replaying_benchmarks(stored)):
        plain["pins"].pop("verify.input", None)  # A replay pins saved tensors in another way.
    if any(tree.is_under(key, _SHAPE_THE_CALLS) for key in changed):
        for name in replaying_benchmarks(plain):
            plain["suite"][name]["digest"] = None


def _has_default_label(model: Tree) -> bool:
    """Returns whether the model's label is just its name, or the name of its config file."""
    default_label = model.get("name")
    if not default_label and model["source"] == "hydra":
        default_label = PurePath(model["config"]).stem
    return bool(default_label) and model["label"] == default_label


def _forget_in_model(model: Tree, stored_model: Tree, changed: set[str]) -> None:
    """Clears the keys of the `model` section that follow from its other keys."""
    if "model.name" in changed and "task" in model:
        model["task"] = None
    if "head" in model and changed & {"model.name", "model.head"}:
        model.update(head=None, task=None, default_chunk_size=None)
        is_users_function = ":" in (model["loss"] or "")
        if not is_users_function:
            model["loss"] = None
    if "model.example" in changed and "input" in model:
        model["input"] = None
    if changed & {"model.task", "model.type"}:
        model["loss"] = None
    if stored_model.get("arguments") and not model.get("arguments") and "/xps/" in (model.get("checkpoint") or ""):
        model["checkpoint"] = None  # the weights of the former Dora experiment
