"""Plans `model=timm`: looks the model up, and pins its weights to a revision on Hugging Face."""

from bench_runner.config.planning.asking import ask_source
from bench_runner.config.planning.model_sources import suggest
from bench_runner.config.planning.pins import FilePinner
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree
from bench_runner.models.sources import hub


def resolve(plain: Tree, pinner: FilePinner) -> None:
    model = plain["model"]
    if model.get("task") and bool(model.get("weights_from")) == model["pretrained"]:
        return  # It is resolved already.
    info = ask_source("timm", "look_up", model["name"])
    suggest(model, task="classification", default_chunk_size=info["chunk_size"])
    if not model["pretrained"]:
        return
    repository = info["repository"]
    if not repository:
        raise UsageError(f"timm has no weights for {model['name']} on Hugging Face. Set model.pretrained=false.")
    model["weights_from"] = repository
    model["revision"] = hub.commit_of(hub.download_once(repository, ("config.json",), model.get("revision")))


def fetch(model: Tree) -> None:
    if model["pretrained"]:
        hub.download(model["weights_from"], hub.TIMM_WEIGHTS, model["revision"])
