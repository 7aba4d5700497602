"""Plans `model=hf`: pins the model to a revision, and reads its class, task and size from its config."""

import json
import mimetypes
import re
from collections.abc import Iterator
from pathlib import Path

from bench_runner.config.planning.asking import ask
from bench_runner.config.planning.model_sources import suggest
from bench_runner.config.planning.pins import FilePinner, digest_model_folder
from bench_runner.core import extras, tree
from bench_runner.core.errors import UsageError
from bench_runner.core.limits import MAX_TEXT_BYTES
from bench_runner.core.targets import is_saved_file
from bench_runner.core.tree import Tree
from bench_runner.models.sources import hub
from bench_runner.models.sources.hf import sentence_modules
from bench_runner.models.sources.hf.heads import TASK_OF_HEAD, head_of
from bench_runner.models.spec import MODELS_OWN_LOSS

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_JSON_FILES = ("[!.]*.json",)
_PROCESSOR_FILES = (
    *_JSON_FILES,
    "vocab*.txt",
    "merges.txt",
    "*.model",
    "*.spm",
    "*.jinja",
    "*.tiktoken",
    "bpe.codes",
)
_IMAGE_SIZES = {"classification": 224, "segmentation": 512}  # the default for each task of an image model


def resolve(plain: Tree, pinner: FilePinner) -> None:
    model = plain["model"]
    _check_text_size(plain, pinner)
    if model["name"].startswith(("/", ".", "~")) or Path(plain["workdir"], model["name"]).is_dir():
        folder = pinner.locate(plain, "model.name", is_folder=True)
        path = folder / "config.json"
        if not path.is_file():
            raise UsageError(f"model.name: {folder} has no config.json. Save the model with save_pretrained.")
    elif model["task"] and (model["head"] or model["default_chunk_size"]) and hub.is_pinned(model["revision"]):
        return  # It is resolved already.
    else:
        path = hub.download_once(model["name"], ("config.json",), model.get("revision"))
        model["revision"] = hub.commit_of(path)
    try:
        hf_config = json.loads(path.read_bytes()) | model.get("kwargs", {})
        architecture = str((hf_config.get("architectures") or [""])[0])
    except (ValueError, TypeError, KeyError):
        raise UsageError(f"{path} is not a JSON object.") from None
    if not model["head"] and _is_image_model(model, hf_config, architecture):
        _resolve_image_model(model, hf_config)
    else:
        _resolve_head(plain, hf_config, architecture, path.parent)
    if model["pooling"]:
        _check_pooling(model, path.parent)
    if Path(model["name"]).is_absolute():
        plain["pins"].setdefault("model.name", digest_model_folder(plain))


def _check_text_size(plain: Tree, pinner: FilePinner) -> None:
    """Refuses a `verify.input` of text that is too large to read whole."""
    file = tree.get(plain, "verify.input")
    if not file or is_saved_file(file):
        return
    path = pinner.locate(plain, "verify.input")
    is_text = (mimetypes.guess_type(path)[0] or "text").startswith(("text", "application/json"))
    if is_text and path.is_file() and path.stat().st_size > MAX_TEXT_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_TEXT_BYTES:,} bytes. Give a part of it.")


def _is_image_model(model: Tree, hf_config: Tree, architecture: str) -> bool:
    """Whether the model is built as an image classifier or segmenter.

    A bare backbone is too, if the keys allow for a head that it has no weights for.
    """
    if model["task"] not in (None, *_IMAGE_SIZES):
        return False
    if re.search("ImageClassification|SemanticSegmentation", architecture) or "pretrained_cfg" in hf_config:
        return True
    if head_of(architecture) or "vocab_size" in hf_config:
        return False
    if model["task"]:
        return True
    needs_all_weights = architecture and model["pretrained"] and model["strict"] and not model["num_classes"]
    if needs_all_weights or not extras.is_installed("transformers"):
        return False
    return bool(ask("sources.hf.build", "classifies_images", "model=hf", str(hf_config.get("model_type"))))


def _resolve_image_model(model: Tree, hf_config: Tree) -> None:
    is_segmenter = any("Segmentation" in name for name in hf_config.get("architectures") or [])
    suggest(model, task="segmentation" if is_segmenter else "classification")
    size = hf_config.get("image_size")
    # SegFormer's config states its encoder's 224, whatever size it segments at.
    if type(size) is not int or is_segmenter:
        size = _IMAGE_SIZES[model["task"]]
    suggest(model, default_chunk_size=size)


def _resolve_head(plain: Tree, hf_config: Tree, architecture: str, folder: Path) -> None:
    """Fills in the class, task and loss of a model whose input its processor makes."""
    model = plain["model"]
    if not Path(model["name"]).is_absolute():
        hub.download_small_files(model["name"], model["revision"], _PROCESSOR_FILES)
    # sentence-transformers keeps the name of the class that the encoder was pretrained in.
    is_embedder = sentence_modules.has_modules(folder) and head_of(architecture) != "items"
    # A stored config has its head, and so stays the model that its signature stands for.
    if is_embedder and not (model["head"] or model["example"]) and _runs_inference(plain):
        suggest(model, pooling=_obstacle_to_pooling(model, folder) is None)
    if (is_embedder and not _is_encoder_alone(architecture)) or not architecture:
        architecture = "AutoModel"
    suggest(model, head=architecture)
    head = head_of(model["head"])
    if head == "items" and _count_labels(model, hf_config) == 1:  # a score, not a class
        suggest(model, task="generic")
    else:
        suggest(model, task=TASK_OF_HEAD.get(head, "generic"))
    if head:
        suggest(model, loss=MODELS_OWN_LOSS)


def _runs_inference(plain: Tree) -> bool:
    return any(options is not None for benchmark, options in plain["suite"].items() if benchmark != "train")


def _is_encoder_alone(architecture: str) -> bool:
    """Whether the class is the encoder of a model that `AutoModel` would build with a decoder, as T5's."""
    return architecture.endswith("EncoderModel")


def _obstacle_to_pooling(model: Tree, folder: Path) -> str | None:
    """Returns why the model's embedding cannot be computed exactly as sentence-transformers does, if it cannot."""
    try:
        layers = sentence_modules.read_modules(folder).layers
    except sentence_modules.CannotPool as error:
        return str(error)
    if model["checkpoint"] and any(layer.has_weights for layer in layers):
        return "model.checkpoint holds no weights for the layers after the pooling"
    hf_config = json.loads((folder / "config.json").read_bytes())
    if hf_config.get("is_encoder_decoder") and not any(map(_is_encoder_alone, hf_config.get("architectures") or ())):
        return "its transformer has a decoder"
    return None


def _check_pooling(model: Tree, folder: Path) -> None:
    """Raises if `model.pooling=true` asks for what cannot be done."""
    obstacle = _obstacle_to_pooling(model, folder)
    if not obstacle and head_of(model["head"] or ""):
        obstacle = f"{model['head']} returns no embeddings of tokens"
    if obstacle:
        raise UsageError(f"{model['name']} cannot be pooled: {obstacle}. Set model.pooling=false.")


def _count_labels(model: Tree, hf_config: Tree) -> int:
    """A classifier's outputs. transformers' default is 2."""
    return model["num_classes"] or hf_config.get("num_labels") or len(hf_config.get("id2label") or ()) or 2


def fetch(model: Tree) -> None:
    name = model["name"]
    if Path(name).is_absolute():
        return
    revision = model["revision"]
    folder = hub.download(name, ("config.json",), revision).parent
    hub.download_small_files(name, revision, _PROCESSOR_FILES if model.get("head") else _JSON_FILES)
    if model.get("pooling"):  # Planning has not read the files of a config that was resolved already.
        _check_pooling(model, folder)
    if not model["pretrained"]:
        return
    path = hub.download(name, _WEIGHTS, revision)
    if path.suffix == ".json":  # an index of shards
        for shard in sorted(set(json.loads(path.read_bytes())["weight_map"].values())):
            hub.download(name, (shard,), revision)
    if model.get("pooling"):
        for layer in sentence_modules.read_modules(folder).layers:
            if layer.has_weights:
                hub.download(name, tuple(f"{layer.path}/{file}" for file in sentence_modules.WEIGHT_FILES), revision)


def warnings(plain: Tree) -> Iterator[str]:
    """Yields that an embedder is measured without its pooling, if that is not by choice."""
    model = plain["model"]
    if model.get("pooling") is not False:
        return
    config_file = Path(model["name"], "config.json")
    if not config_file.is_absolute():
        config_file = hub.download(model["name"], ("config.json",), model["revision"], offline=True)
    if not sentence_modules.has_modules(config_file.parent):
        return
    obstacle = _obstacle_to_pooling(model, config_file.parent)
    if obstacle:
        yield (
            f"This is the bare transformer, without the pooling of sentence-transformers, since {obstacle}. "
            "To measure all of it, return the SentenceTransformer from a function of your own as model.target."
        )
