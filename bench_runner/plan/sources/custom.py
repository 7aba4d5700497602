from bench_runner.plan.pins import Pinner
from bench_runner.tree import Tree


def resolve(plain: Tree, pinner: Pinner) -> None:
    if plain["model"].get("root"):
        pinner.locate(plain, "model.root", is_folder=True)
