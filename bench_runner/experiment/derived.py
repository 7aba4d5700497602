"""Clears what planning filled into a stored config, where an override changes what it came from."""

from bench_runner.experiment import keys, tree
from bench_runner.experiment.tree import Tree

_ANOTHER_MODEL = ("model", "model.config", "model.name")


def forget_derived(config: Tree, stored: Tree, changed: tuple[str, ...]) -> None:
    model, was = config["model"], stored["model"]
    for key, origins in keys.DERIVED.items():
        if set(origins) & set(changed) and tree.has(config, key):
            tree.put(config, key, None)
    if set(_ANOTHER_MODEL) & set(changed) and stored["chunk_size"] == was.get("default_chunk_size"):
        config["chunk_size"] = None
    if "model" not in changed and set(_ANOTHER_MODEL) & set(changed):
        model["default_chunk_size"] = None
        if was.get("name") and was["label"] == was["name"]:
            model["label"] = None
    if "model.name" in changed and "task" in model:
        model["task"] = None
    if {"model.task", "model.type"} & set(changed):
        model["loss"] = None
    if was.get("arguments") and not model.get("arguments") and "/xps/" in (model.get("checkpoint") or ""):
        model["checkpoint"] = None  # the weights of the former Dora experiment
    config["pins"] = {
        key: pin for key, pin in stored["pins"].items() if tree.get(config, key) and not tree.is_under(key, changed)
    }
