"""Plans `model=hydra`: copies the model's part of the user's config into ours, as their program would compose it."""

import re
from collections.abc import Iterator
from pathlib import Path

from bench_runner.config.planning.pins import FilePinner
from bench_runner.core.targets import checkout_of
from bench_runner.core.tree import Tree
from bench_runner.models.sources.hydra.composing import TARGET, Request
from bench_runner.models.sources.hydra.project import compose_as_project


def resolve(plain: Tree, pinner: FilePinner) -> Iterator[str]:
    model = plain["model"]
    if model["contents"] is None:
        path = pinner.locate(plain, "model.config")
        request = Request(path=str(path), key=model["key"], overrides=model["overrides"], kwargs=model["kwargs"])
        contents, unused_keys = compose_as_project(request)
        model["contents"] = contents
        for key in unused_keys:
            yield f"Only the model is taken from {path.name}, so its hydra.{key} has no effect here."
        if model["label"] in (None, "hydra"):
            model["label"] = path.stem
        if not model["root"]:
            model["root"] = str(_import_folder(request.config_dir, contents[TARGET], plain["workdir"]))
    if model["root"]:
        pinner.locate(plain, "model.root", is_folder=True)


def _import_folder(config_dir: Path, target: str, workdir: str) -> Path:
    """The nearest folder around the config that has the target's code, or else the project's folder."""
    names = [*re.findall(r"\w+", str(target)), "_", "_"]  # padded, for a target with fewer parts
    package, module = names[:2]
    project = checkout_of(config_dir) or config_dir.parent
    folders = []
    for folder in (config_dir, *config_dir.parents):
        if folder.is_relative_to(project):
            folders += [folder, folder / "src"]
    folders += [Path(workdir), Path(workdir, "src")]

    # A Python file has to be there, since a folder of configs may share the package's name.
    exact = (f"{package}.py", f"{package}/__init__.py", f"{package}/{module}.py", f"{package}/{module}/**/*.py")
    for_misspelt_module = (f"{package}/*.py",)
    for patterns in (exact, for_misspelt_module):
        for folder in folders:
            if any(any(folder.glob(pattern)) for pattern in patterns):
                return folder
    return project
