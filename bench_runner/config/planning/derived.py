"""Clears what planning filled into a stored config, where an override changes what it came from."""

from pathlib import PurePath

from bench_runner.config.keys import keys_of
from bench_runner.core import tree
from bench_runner.core.tree import Tree

_ANOTHER_MODEL = ("model", "model.config", "model.name")


def forget_derived(plain: Tree, stored: Tree, changed: tuple[str, ...]) -> None:
    model, was = plain["model"], stored["model"]
    for key, origins in keys_of(plain).derived.items():
        if any(tree.is_under(one, origins) for one in changed) and tree.has(plain, key):
            tree.put(plain, key, None)
    if set(_ANOTHER_MODEL) & set(changed) and stored["chunk_size"] == was.get("default_chunk_size"):
        plain["chunk_size"] = None
    if "model" not in changed and set(_ANOTHER_MODEL) & set(changed):
        model["default_chunk_size"] = None
        own_name = was.get("name") or (was["source"] == "hydra" and PurePath(was["config"]).stem)
        if own_name and was["label"] == own_name:
            model["label"] = None
    if "model.name" in changed and "task" in model:
        model["task"] = None
    if "head" in model and {"model.name", "model.head"} & set(changed):
        loss = model["loss"] if ":" in (model["loss"] or "") else None
        model.update(head=None, task=None, loss=loss, default_chunk_size=None)
    if "model.example" in changed and "input" in model:
        model["input"] = None
    if {"model.task", "model.type"} & set(changed):
        model["loss"] = None
    if was.get("arguments") and not model.get("arguments") and "/xps/" in (model.get("checkpoint") or ""):
        model["checkpoint"] = None  # the weights of the former Dora experiment
    plain["pins"] = {
        key: pin for key, pin in stored["pins"].items() if tree.get(plain, key) and not tree.is_under(key, changed)
    }
