"""Pins a transformers model to a revision, and reads its class, task and size from its config."""

import json
import mimetypes
import re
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
from bench_runner.models.sources.hf.heads import TASK_OF_HEAD, head_of
from bench_runner.models.spec import MODELS_OWN_LOSS

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_PROCESSORS = ("[!.]*.json", "vocab*.txt", "merges.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "bpe.codes")
_SIDES = {"classification": 224, "segmentation": 512}


def resolve(plain: Tree, pinner: FilePinner) -> None:
    model = plain["model"]
    _check_text_size(plain, pinner)
    if model["name"].startswith(("/", ".", "~")) or Path(plain["workdir"], model["name"]).is_dir():
        folder = pinner.locate(plain, "model.name", is_folder=True)
        path = folder / "config.json"
        if not path.is_file():
            raise UsageError(f"model.name: {folder} has no config.json. Save the model with save_pretrained.")
        plain["pins"].setdefault("model.name", digest_model_folder(plain))
    elif model["task"] and (model["head"] or model["default_chunk_size"]) and len(model["revision"] or "") == 40:
        return
    else:
        path = hub.download_once(model["name"], ("config.json",), model.get("revision"))
        model["revision"] = hub.commit_of(path)
    try:
        own = json.loads(path.read_bytes()) | model.get("kwargs", {})
        named = str((own.get("architectures") or [""])[0])
    except (ValueError, TypeError, KeyError):
        raise UsageError(f"{path} is not a JSON object.") from None
    if model["head"] or not _takes_an_image_head(model, own, named):
        _resolve_head(model, own, named, path.parent)
        return
    is_segmenter = any("Segmentation" in name for name in own.get("architectures") or [])
    suggest(model, task="segmentation" if is_segmenter else "classification")
    side = own.get("image_size")
    # SegFormer's config states its encoder's 224, whatever size it segments at.
    suggest(model, default_chunk_size=side if type(side) is int and not is_segmenter else _SIDES[model["task"]])


def _check_text_size(plain: Tree, pinner: FilePinner) -> None:
    if (named := tree.get(plain, "verify.input")) and not is_saved_file(named):
        path = pinner.locate(plain, "verify.input")
        is_text = (mimetypes.guess_type(path)[0] or "text").startswith(("text", "application/json"))
        if is_text and path.stat().st_size > MAX_TEXT_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MAX_TEXT_BYTES:,} bytes. Give a part of it.")


def _takes_an_image_head(model: Tree, own: Tree, named: str) -> bool:
    """So does a backbone, if the keys allow for a head that it has no weights for."""
    if model["task"] not in (None, *_SIDES):
        return False
    if re.search("ImageClassification|SemanticSegmentation", named) or "pretrained_cfg" in own:
        return True
    if head_of(named) or "vocab_size" in own:
        return False
    allows_new_head = not (named and model["pretrained"] and model["strict"]) or model["num_classes"]
    question = ("sources.hf.build", "classifies_images", "model=hf", str(own.get("model_type")))
    return bool(model["task"] or (allows_new_head and extras.is_installed("transformers") and ask(*question)))


def _resolve_head(model: Tree, own: Tree, named: str, folder: Path) -> None:
    if not Path(model["name"]).is_absolute():
        hub.download_small_files(model["name"], model["revision"], _PROCESSORS)
    # sentence-transformers keeps the name of the class that the encoder was pretrained in.
    is_embedder = (folder / "modules.json").exists() and head_of(named) != "items"
    suggest(model, head="AutoModel" if is_embedder or not named else named)
    head = head_of(model["head"])
    is_score = (
        head == "items" and (model["num_classes"] or own.get("num_labels") or len(own.get("id2label") or "ab")) == 1
    )
    suggest(model, task="generic" if is_score else TASK_OF_HEAD.get(head, "generic"))
    suggest(model, loss=MODELS_OWN_LOSS if head else None)


def fetch(model: Tree) -> None:
    if Path(model["name"]).is_absolute():
        return
    hub.download(model["name"], ("config.json",), model["revision"])
    hub.download_small_files(model["name"], model["revision"], _PROCESSORS if model.get("head") else _PROCESSORS[:1])
    if model["pretrained"]:
        path = hub.download(model["name"], _WEIGHTS, model["revision"])
        shards = json.loads(path.read_bytes())["weight_map"].values() if path.suffix == ".json" else ()
        for shard in sorted(set(shards)):
            hub.download(model["name"], (shard,), model["revision"])
