"""What a mode does in a worker. As it stands, it is eager PyTorch."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bench_runner.backends.context import Context
from bench_runner.backends.int8.repair import FloatLayers
from bench_runner.backends.recipe import Recipe
from bench_runner.config.config import Config
from bench_runner.core.columns import Figures
from bench_runner.models.precision import DTYPES, with_autocast
from bench_runner.portable.assumptions import Assumption
from bench_runner.status import Unsupported


class Mode:
    replays_graphs = False  # A replayed CUDA graph allocates nothing, so its memory shows only while it is recorded.
    is_whole_step = True  # False where the user's step or `generate` calls what `wrap` returns, perhaps several times.
    hides_operators = False  # Then the proof that the precision applies comes from watching the module run eagerly.
    applies_precision = False  # It quantizes by its own means, and proves its precision through `note_types`.
    changes_module = False  # `wrap` changes the module's parts in place, so it does not matter who calls them.
    unseen_bytes = 0  # what it holds outside torch's allocator
    build_s: float | None = None  # what the last `wrap` took to build its program, if that was only a part of it
    quantized_name: str | None = None  # stands for a module that was quantized before `wrap`
    context: Context  # from before `wrap` on
    write: Callable[[Any, Path], None]  # in `hand_over`: saves an object for `storage.read`

    def __init__(self, config: Config, device_type: str) -> None:
        self.config = config
        self.spec = config.optimize
        self.device_type = device_type
        self.facts: Figures = {}  # the columns that are known after the first step
        self.warnings: list[str] = []
        self.after_compiling: list[Callable[[], None]] = []  # called after the first step

    def wrap(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> Callable[..., Any]:
        """The forward pass to time, autocast included."""
        return with_autocast(module, self.config.precision, self.device_type)

    def takes_call(self, module: nn.Module, given: Sequence[Any], named: Mapping[str, Any]) -> bool:
        """Whether `wrap` suits a module that the user's step calls with these arguments."""
        return not named and all(isinstance(x, Tensor) for x in given)

    def confirm(self, step: Callable[[], None]) -> None:
        """Raises Unsupported if steps do not run in this mode. It may take an untimed step to find out."""

    def save(self, path: Path) -> None:
        raise NotImplementedError

    def hand_over(self, folder: Path) -> Recipe:
        """For an export: writes what the last `wrap` built into the folder. A subclass does not inherit this one."""
        if type(self) is not Mode:
            raise Unsupported(f"optimize={self.spec.mode} cannot be exported, since its mode has no hand_over method.")
        return Recipe(self.autocast_code(), takes_module=True)

    def autocast_code(self) -> list[str]:
        name = self.config.precision.autocast
        return [f"model = precision.in_autocast(model, {self.device_type!r}, {DTYPES[name]})"] if name else []

    def counters(self) -> dict[str, int]:
        """Running totals, by column. What is recorded is their growth during the timed steps."""
        return {}

    def figures(self) -> Figures:
        return {}

    def note_assumptions(self, assumptions: Iterable[Assumption]) -> None:
        """Takes what the program holds of the values that the model's Python code read."""
        lines = [one.line for one in assumptions if not one.is_assertion]
        if not lines:
            return
        self.facts["guarded_lines"] = list(dict.fromkeys([*self.facts.get("guarded_lines", ()), *lines]))
        self.warnings.append(
            f"The model reads a tensor's value at {' and '.join(self.facts['guarded_lines'][:3])}. The speed-up holds "
            "for the branch that its example took. An export runs an input that takes another in eager PyTorch."
        )

    def note_types(self, layers: Mapping[str, int]) -> None:
        """Takes the layers that compute in each type. Raises Unsupported if none does in the experiment's."""
        wanted = self.config.precision.computes_in
        if wanted != "fp32" and not layers.get(wanted):
            found = " and ".join(layers) or "no type, since it has no convolution or matrix product"
            raise Unsupported(
                f"Nothing was computed in {wanted}: with optimize={self.spec.mode} on this device, "
                f"the model computes in {found}.{self.spec.int8_reach(self.config.precision)}"
            )
        counts = Counter(self.facts.get("layers_by_type")) + Counter(layers)
        self.facts["layers_by_type"] = dict(counts.most_common()) or None
        self.facts["compute_type"] = "+".join(name for name, _ in counts.most_common()) or wanted

    def note_int8(self, choice: FloatLayers, quantize_s: float) -> None:
        self.facts["float_layers"] = [*self.facts.get("float_layers", ()), *choice.float_layers]
        self.facts["quantize_s"] = self.facts.get("quantize_s", 0.0) + max(quantize_s, choice.seconds)
        self.warnings += filter(None, [choice.warning])
