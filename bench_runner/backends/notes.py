"""What building a program finds out, and the columns that this gives a row."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from bench_runner.backends.artifact_cache import CachedArtifact
from bench_runner.backends.int8.repair import FloatLayers
from bench_runner.config.config import Config
from bench_runner.core.columns import Figures
from bench_runner.portable.assumptions import Assumption
from bench_runner.status import Unsupported


class BuildNotes:
    """The findings of one build. A row with several programs adds theirs up, in `columns_of`."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.warnings: list[str] = []
        self.facts: Figures = {}  # columns that do not add up, such as the runtime's version
        self.guarded_lines: list[str] = []
        self.layers_by_type: Counter[str] | None = None
        self.compiled_blocks: Counter[str] = Counter()
        self.float_layers: list[str] = []
        self.quantize_s: float | None = None
        self.export_s: float | None = None
        self.is_export_reused = True

    def note_assumptions(self, assumptions: Iterable[Assumption]) -> None:
        """Records the lines where the model's Python code read a value that the program now takes for granted."""
        lines = [assumption.line for assumption in assumptions if not assumption.is_assertion]
        if not lines:
            return
        self.guarded_lines = list(dict.fromkeys([*self.guarded_lines, *lines]))
        self.warnings.append(
            f"The model reads a tensor's value at {' and '.join(self.guarded_lines[:3])}. The speed-up holds "
            "for the branch that its example took. An export runs an input that takes another in eager PyTorch."
        )

    def note_types(self, layers: Mapping[str, int]) -> None:
        """Records how many layers compute in each type. Raises Unsupported if none does in the experiment's."""
        precision = self.config.precision
        spec = self.config.optimize
        wanted = precision.computes_in
        if precision.quantize == "int8_weights":  # Such a layer multiplies in float.
            wanted = precision.quantize
        if wanted != "fp32" and not layers.get(wanted):
            types = " and ".join(layers) or "no type, since it has no convolution or matrix product"
            raise Unsupported(
                f"Nothing was computed in {wanted}: with optimize={spec.mode} on this device, "
                f"the model computes in {types}.{spec.int8_reach(precision)}"
            )
        self.layers_by_type = Counter(self.layers_by_type) + Counter(layers)

    def note_int8(self, choice: FloatLayers, quantize_s: float) -> None:
        """Records which layers stay in float, and what quantizing took."""
        self.float_layers += choice.float_layers
        self.quantize_s = (self.quantize_s or 0.0) + max(quantize_s, choice.seconds)
        if choice.has_row_scales:
            self.facts["has_row_scales"] = True
        if choice.warning:
            self.warnings.append(choice.warning)

    def note_export(self, artifact: CachedArtifact, measurement: str) -> None:
        """Records what a stage of the graph's export took, and whether another measurement had made it."""
        self.export_s = (self.export_s or 0.0) + artifact.seconds
        if artifact.maker == measurement:
            self.is_export_reused = False


def columns_of(builds: Sequence[BuildNotes]) -> Figures:
    """Returns the columns that these builds give together."""
    columns: Figures = {}
    for notes in builds:
        columns |= notes.facts

    guarded_lines = [line for notes in builds for line in notes.guarded_lines]
    if guarded_lines:
        columns["guarded_lines"] = list(dict.fromkeys(guarded_lines))

    blocks = sum((notes.compiled_blocks for notes in builds), Counter[str]())
    if blocks:
        columns["compiled_blocks"] = dict(blocks)

    counts = [notes.layers_by_type for notes in builds if notes.layers_by_type is not None]
    if counts:
        layers = dict(sum(counts, Counter[str]()).most_common())
        columns["layers_by_type"] = layers or None
        columns["compute_type"] = "+".join(layers) or builds[0].config.precision.computes_in

    quantize_times = [notes.quantize_s for notes in builds if notes.quantize_s is not None]
    if quantize_times:
        columns["quantize_s"] = sum(quantize_times)
        columns["float_layers"] = [layer for notes in builds for layer in notes.float_layers]

    export_times = [notes.export_s for notes in builds if notes.export_s is not None]
    if export_times:
        columns["export_s"] = sum(export_times)
        columns["export_reused"] = all(notes.is_export_reused for notes in builds)
    return columns
