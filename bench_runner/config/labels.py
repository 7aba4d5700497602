"""Names for a stored config's model, precision and optimize mode.

The last two are read off the settings, not off the YAML file that was chosen, so that
`precision=fp32 precision.autocast=bf16` is never shown as fp32.
"""

from bench_runner.core.tree import Tree


def model_label(plain: Tree) -> str:
    return str(plain["model"].get("label") or plain["model"]["source"])


def precision_label(plain: Tree) -> str:
    precision = plain["precision"]
    name: str = f"amp_{precision['autocast']}" if precision.get("autocast") else precision["weights"]
    name = precision.get("quantize") or name
    if precision.get("tf32") is None:
        return name
    if precision["tf32"]:
        return "tf32" if name == "fp32" else f"{name}+tf32"
    return f"{name}_strict"


def optimize_label(plain: Tree) -> str:
    optimize = plain["optimize"]
    parts = [optimize["mode"]] if optimize["mode"] != "eager" else []
    if optimize.get("compile_mode"):
        parts[0] += "_" + optimize["compile_mode"].replace("-", "_")
    if optimize["channels_last"]:
        parts.append("channels_last")
    return "+".join(parts) or "default"


def benchmark_names(plain: Tree) -> list[str]:
    return [name for name, options in plain["suite"].items() if options is not None]
