"""What a training run leaves as evidence. Agents import this, so it needs only the standard library."""

from dataclasses import dataclass, field

LOSS = "loss"
GRADIENT_NORM = "gradient norm"
UPDATE_NORM = "update norm"  # of the move since the weights were last read
GROWTH = "growth along the first weights"  # which weight decay changes, and rounding hardly does
DISTANCE = "distance from the first weights"

Curve = list[tuple[int, float]]  # a value by its step, counted from 1. JSON makes each pair a list.
Update = tuple[int, int]  # its step, and its optimizer's number in the order of their first updates


@dataclass
class TrainingRun:
    """`asdict` gives its JSON, and `TrainingRun(**json)` reads that."""

    curves: dict[str, Curve] = field(default_factory=dict)
    # For each source of data, such as a loader, a digest of what it gave by the step in which it did
    data: dict[str, list[tuple[int, str]]] = field(default_factory=dict)
    overflowed: list[Update] = field(default_factory=list)  # the updates that fp16's scaler skipped

    @property
    def steps(self) -> int:
        return len(self.curves.get(LOSS, ()))

    @property
    def losses(self) -> list[float]:
        return [value for _, value in self.curves.get(LOSS, ())]

    def first(self, steps: int) -> "TrainingRun":
        """Returns the run as it was after that many steps."""
        curves = {name: [point for point in curve if point[0] <= steps] for name, curve in self.curves.items()}
        data = {name: [entry for entry in digests if entry[0] <= steps] for name, digests in self.data.items()}
        return TrainingRun(curves, data, [update for update in self.overflowed if update[0] <= steps])
