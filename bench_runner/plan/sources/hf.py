"""Pins a transformers model to a revision, and reads its task and size from its config."""

import json
from pathlib import Path

from bench_runner.errors import UsageError
from bench_runner.files import hub
from bench_runner.plan.pins import Pinner, digest_model_folder
from bench_runner.plan.sources import suggest
from bench_runner.tree import Tree

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_SIDES = {"classification": 224, "segmentation": 512}


def resolve(plain: Tree, pinner: Pinner) -> None:
    model = plain["model"]
    if model["name"].startswith(("/", ".", "~")) or Path(plain["workdir"], model["name"]).is_dir():
        folder = pinner.locate(plain, "model.name", is_folder=True)
        path = folder / "config.json"
        if not path.is_file():
            raise UsageError(f"model.name: {folder} has no config.json. Save the model with save_pretrained.")
        plain["pins"].setdefault("model.name", digest_model_folder(plain))
    elif model.get("task") and model.get("default_chunk_size") and len(model.get("revision") or "") == 40:
        return
    else:
        path = hub.download_once(model["name"], ("config.json",), model.get("revision"))
        model["revision"] = hub.commit_of(path)
    try:
        own = json.loads(path.read_bytes()) | model.get("kwargs", {})
    except (ValueError, TypeError):
        raise UsageError(f"{path} is not a JSON object.") from None
    is_segmenter = any("Segmentation" in name for name in own.get("architectures") or [])
    suggest(model, task="segmentation" if is_segmenter else "classification")
    side = own.get("image_size")
    # SegFormer's config states its encoder's 224, whatever size it segments at.
    suggest(model, default_chunk_size=side if type(side) is int and not is_segmenter else _SIDES[model["task"]])


def fetch(model: Tree) -> None:
    if Path(model["name"]).is_absolute():
        return
    hub.download(model["name"], ("config.json",), model["revision"])
    if model["pretrained"]:
        path = hub.download(model["name"], _WEIGHTS, model["revision"])
        shards = json.loads(path.read_bytes())["weight_map"].values() if path.suffix == ".json" else ()
        for shard in sorted(set(shards)):
            hub.download(model["name"], (shard,), model["revision"])
