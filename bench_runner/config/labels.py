"""Names for a stored config's model, precision and optimize mode.

The last two are read off the settings, not off the YAML file that was chosen, so that
`precision=fp32 precision.autocast=bf16` is never shown as fp32.
"""

from bench_runner.core.tree import Tree


def model_label(plain: Tree) -> str:
    return str(plain["model"].get("label") or plain["model"]["source"])


def precision_label(plain: Tree) -> str:
    """Returns a name such as `fp32`, `amp_bf16`, `tf32` or `fp32_strict`."""
    precision = plain["precision"]
    name: str
    if precision.get("quantize"):
        name = precision["quantize"]
    elif precision.get("autocast"):
        name = f"amp_{precision['autocast']}"
    else:
        name = precision["weights"]

    if precision.get("tf32") is None:
        return name
    if not precision["tf32"]:
        return f"{name}_strict"
    if name == "fp32":
        return "tf32"
    return f"{name}+tf32"


def optimize_label(plain: Tree) -> str:
    """Returns a name such as `default`, `compile_max_autotune` or `jit+channels_last`."""
    optimize = plain["optimize"]
    parts = []
    if optimize["mode"] != "eager":
        parts.append(optimize["mode"])
    if optimize.get("compile_mode"):
        parts[0] += "_" + optimize["compile_mode"].replace("-", "_")
    if optimize["channels_last"]:
        parts.append("channels_last")
    if optimize.get("by_length"):
        parts.append("by_length")
    for route in optimize.get("routes") or ():
        parts.append(f"{route['mode']}_from_{route['from_size']}")
    return "+".join(parts) or "default"


def benchmark_names(plain: Tree) -> list[str]:
    """Returns the benchmarks that a config runs, in order."""
    return [name for name, options in plain["suite"].items() if options is not None]


def replaying_benchmarks(plain: Tree) -> list[str]:
    """Returns those of a planned config's benchmarks whose work is its real input."""
    suite = plain["suite"]
    return [
        name for name in ("replay", "generate") if suite.get(name) and (name == "replay" or suite[name].get("decoding"))
    ]
