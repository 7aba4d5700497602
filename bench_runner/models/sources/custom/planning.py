"""Plans `model=custom`: checks that `model.root` is a folder, and makes it absolute."""

from bench_runner.config.planning.pins import FilePinner
from bench_runner.core.tree import Tree


def resolve(plain: Tree, pinner: FilePinner) -> None:
    if plain["model"].get("root"):
        pinner.locate(plain, "model.root", is_folder=True)
