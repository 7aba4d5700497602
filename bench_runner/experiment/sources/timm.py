"""Looks a timm model up, and pins its weights to a revision on Hugging Face."""

from bench_runner.errors import UsageError
from bench_runner.experiment import hub
from bench_runner.experiment.pins import Pinner
from bench_runner.experiment.registry import ask_source
from bench_runner.experiment.sources import suggest
from bench_runner.experiment.tree import Tree

WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def resolve(config: Tree, pinner: Pinner) -> None:
    model = config["model"]
    if model.get("task") and bool(model.get("weights_from")) == model["pretrained"]:
        return
    own = ask_source("timm", "look_up", model["name"])
    suggest(model, task="classification", default_chunk_size=own["chunk_size"])
    if model["pretrained"]:
        if not own["repository"]:
            raise UsageError(f"timm has no weights for {model['name']} on Hugging Face. Set model.pretrained=false.")
        model["weights_from"] = own["repository"]
        model["revision"] = hub.commit_of(hub.download_once(own["repository"], ("config.json",), model.get("revision")))


def fetch(model: Tree) -> None:
    if model["pretrained"]:
        hub.download(model["weights_from"], WEIGHTS, model["revision"])
