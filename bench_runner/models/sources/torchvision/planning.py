"""Plans `model=torchvision`: looks the model up, and pins its weights by their file, whose name holds its hash."""

from bench_runner.config.planning.asking import ask_source
from bench_runner.config.planning.model_sources import suggest
from bench_runner.config.planning.pins import FilePinner
from bench_runner.core.tree import Tree


def resolve(plain: Tree, pinner: FilePinner) -> None:
    model = plain["model"]
    if model.get("task") and bool(model.get("weights_from")) == model["pretrained"]:
        return  # It is resolved already.
    info = ask_source("torchvision", "look_up", model["name"], model.get("revision"))
    suggest(model, task=info["task"], default_chunk_size=info["chunk_size"])
    if model["pretrained"]:
        model.update(revision=info["weights"], weights_from=info["file"])


def fetch(model: Tree) -> None:
    if model["pretrained"]:
        ask_source("torchvision", "download", model["name"], model["revision"], model["weights_from"])
