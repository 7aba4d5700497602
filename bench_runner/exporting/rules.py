"""What may not be exported, and what an export's record may not say about its user."""

from bench_runner.config.config import NOISE, Config
from bench_runner.core import tree
from bench_runner.core.columns import Figures
from bench_runner.core.errors import BenchError, UsageError
from bench_runner.core.privacy import without_paths
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree
from bench_runner.store.settings import is_untrained

_UNPROVEN = {
    "blind": "its check could not have seen a fault. Measure it with model.checkpoint",
    "noise_only": "its loss was checked only on noise. Measure it with data or verify.input",
    "skipped": "its check could not run. Measure it where eager fp32 fits",
    "unstable": "the model differs from itself between two runs. Switch its randomness off",
}
_OF_THE_USER = ("hostname", "cuda_visible_devices", "device_uuid")
_SHARED_SECTIONS = ("threads", "suite")  # of a variant's first value, which the proof's other side runs with


def refuse_unproven(row: Row, config: Config) -> None:
    """Raises unless the row's check has shown that its output is right."""
    verification: str | None = row["verification"]
    calibrated_on, _ = config.sample_sources(row["benchmark"])
    if config.precision.quantize and calibrated_on == NOISE:
        verification = "noise_only"
    if verification in _UNPROVEN:
        raise BenchError(f"{row['signature']} is not exported, since {_UNPROVEN[verification]}.")


def refuse_weights(weights: Figures, may_be_untrained: bool) -> None:
    """Raises for weights that are untrained, or may be the wrong set. `weights` is what `examine_weights` found."""
    others = weights.get("other_weight_sets")
    if others:
        raise UsageError(
            f"The checkpoint also holds {', '.join(map(repr, others))}, and the weights to ship may be those. "
            f"Measure it with model.checkpoint_key, one of: {', '.join([weights['weight_set'], *others])}."
        )
    if is_untrained(weights) and not may_be_untrained:
        cause = "change with the seed" if weights.get("seeded_weights") else "are untrained"
        raise UsageError(
            f"Some or all of the model's weights {cause}, so the export would output noise. Measure it with "
            "model.checkpoint or model.pretrained=true, or add --untrained."
        )


def shared_config(config: Config, benchmark: str, device: str) -> Tree:
    """Returns all of the config that `check` needs, and nothing of the user's files, data or cluster."""
    plain = config.plain()
    plain |= {
        "model": {"source": "custom", "target": "model.py:load", "task": config.model.task_name, "input": ["batch"]},
        "data": {"source": "synthetic"},
        "launcher": {"kind": "local"},
        "device": device,
        "pins": {},
        "output_dir": "outputs",
    }
    plain |= dict.fromkeys(("workdir", "snapshot", "name", "swept", "helper_keys", "variants", "data_stamp"))
    plain["verify"]["input"] = None
    baseline = plain["baseline"]
    sections = {key: value for key, value in (baseline["sections"] or {}).items() if key in _SHARED_SECTIONS}
    first_values = baseline["first_values"] or {}
    first_values = {key: value for key, value in first_values.items() if tree.is_under(key, _SHARED_SECTIONS)}
    baseline |= {"sections": sections or None, "first_values": first_values or None}
    for holder in (plain, sections):
        if "suite" in holder:
            holder["suite"] = {benchmark: holder["suite"][benchmark]}
            if holder["suite"][benchmark].get("file"):
                holder["suite"][benchmark] |= {"file": None, "length": "40s"}
    shared: Tree = without_paths(plain)
    return shared


def shared_figures(measured: Figures) -> Figures:
    """Returns the figures without the user's host, cards and paths."""
    shared: Figures = without_paths({name: value for name, value in measured.items() if name not in _OF_THE_USER})
    return shared
