from bench_runner.experiment.pins import Pinner
from bench_runner.experiment.tree import Tree


def resolve(config: Tree, pinner: Pinner) -> None:
    if config["model"].get("root"):
        pinner.locate(config, "model.root", is_folder=True)
