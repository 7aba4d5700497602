"""Names for a config's model, precision and optimize mode.

The last two are read off the settings, not off the YAML file that was chosen, so that
`precision=fp32 precision.autocast=bf16` is never shown as fp32.
"""

from bench_runner.experiment.tree import Tree

READ_DATA = ("loader", "collate", "pipeline", "validate")  # the benchmarks that the `data` section bears on


def model_label(config: Tree) -> str:
    return str(config["model"].get("label") or config["model"]["source"])


def precision_label(config: Tree) -> str:
    precision = config["precision"]
    name: str = f"amp_{precision['autocast']}" if precision.get("autocast") else precision["weights"]
    if precision.get("tf32") is None:
        return name
    if precision["tf32"]:
        return "tf32" if name == "fp32" else f"{name}+tf32"
    return f"{name}_strict"


def optimize_label(config: Tree) -> str:
    optimize = config["optimize"]
    parts = [optimize["mode"]] if optimize["mode"] != "eager" else []
    if optimize.get("compile_mode"):
        parts[0] += "_" + optimize["compile_mode"].replace("-", "_")
    if optimize["channels_last"]:
        parts.append("channels_last")
    return "+".join(parts) or "default"


def setting_label(config: Tree, with_keys: bool = True) -> str:
    """As it would be typed, or for a table without the keys."""
    labels = {"precision": precision_label(config), "optimize": optimize_label(config)}
    words = [f"{key}={label}" if with_keys else label for key, label in labels.items()]
    return " ".join([*words, *["cudnn_benchmark=true"] * config["cudnn_benchmark"]])


def benchmark_names(config: Tree) -> list[str]:
    return [name for name, options in config["suite"].items() if options is not None]
