"""Copies a model's part of the user's own Hydra config into ours, as their program would compose it."""

import re
from collections.abc import Iterator
from pathlib import Path

from bench_runner.config.planning.pins import FilePinner
from bench_runner.core.targets import checkout_of
from bench_runner.core.tree import Tree
from bench_runner.models.sources.hydra.project import TARGET, Request, contents_of


def resolve(plain: Tree, pinner: FilePinner) -> Iterator[str]:
    model = plain["model"]
    if model["contents"] is None:
        path = pinner.locate(plain, "model.config")
        request = Request(str(path), model["key"], model["overrides"], model["kwargs"])
        contents, unused = contents_of(request)
        model["contents"] = contents
        for key in unused:
            yield f"Only the model is taken from {path.name}, so its hydra.{key} has no effect here."
        model["label"] = path.stem if model["label"] in (None, "hydra") else model["label"]
        model["root"] = model["root"] or str(_import_folder(request.folder, contents[TARGET], plain["workdir"]))
    if model["root"]:
        pinner.locate(plain, "model.root", is_folder=True)


def _import_folder(conf: Path, target: str, workdir: str) -> Path:
    """The nearest folder around the config that has the target's code. A folder of configs may share its name."""
    package, inner, *_ = (*re.findall(r"\w+", str(target)), "_", "_")
    top = checkout_of(conf) or conf.parent
    around = [folder for folder in (conf, *conf.parents) if folder.is_relative_to(top)]
    folders = [own for place in (*around, Path(workdir)) for own in (place, place / "src")]
    sure = (f"{package}.py", f"{package}/__init__.py", f"{package}/{inner}.py", f"{package}/{inner}/**/*.py")
    for signs in (sure, (f"{package}/*.py",)):  # The second finds the package of a misspelt module.
        for folder in folders:
            if any(next(folder.glob(sign), None) for sign in signs):
                return folder
    return top
