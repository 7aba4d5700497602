"""Plans a model of the demucs package: pins a pretrained one to a revision of its repository on Hugging Face."""

from bench_runner.config.planning.pins import FilePinner
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree
from bench_runner.models.sources import hub
from bench_runner.separation.demucs.pretrained import locate_bag, pretrained_files


def resolve(plain: Tree, pinner: FilePinner) -> None:
    model = plain["model"]
    if not model.get("name"):
        if not (model.get("architecture") or model.get("checkpoint")):
            raise UsageError("Give model.architecture, model.name or model.checkpoint.")
        return
    if model.get("checkpoint") or model.get("kwargs"):
        raise UsageError(
            "A pretrained model.name has its own arguments and weights. Drop model.kwargs and model.checkpoint."
        )
    if model.get("label") == model.get("architecture"):
        model["label"] = model["name"]
    model["architecture"] = None
    if not hub.is_pinned(model.get("revision")):
        repository, bag = locate_bag(model["name"])
        model["revision"] = hub.commit_of(hub.download_once(repository, (f"{bag}.yaml",), model.get("revision")))


def fetch(model: Tree) -> None:
    if model["name"]:
        pretrained_files(model["name"], model["revision"], offline=False)
