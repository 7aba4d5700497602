"""Searches for the largest size that fits, and for the setting with the best throughput."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from bench_runner import units
from bench_runner.analysis.advice import is_trusted, work_rate
from bench_runner.analysis.settings import ran_on
from bench_runner.status import Status
from bench_runner.store.rows import Row

ASSUMED_CONTEXT_BYTES = 2**30  # where NVML cannot tell us the CUDA context's size
_CLEAR_LOSS = 0.8  # A setting is dropped if even its interval's top is below this share of the best one's bottom.


@dataclass(frozen=True)
class Limits:
    memory_bytes: int | None = None
    latency_s: float | None = None

    def broken_by(self, row: Row) -> str | None:
        """Why a probe does not fit, or None if it does."""
        if row["status"] != Status.OK:
            return str(row["status"])
        if self.memory_bytes and memory_needed(row) > self.memory_bytes:
            return f"needs {units.size(memory_needed(row))}"
        if self.latency_s and row["time_p99_s"] > self.latency_s:
            return f"p99 of {units.seconds(row['time_p99_s'])}"
        return None


def memory_needed(row: Row) -> int:
    """On CUDA the card must also hold the allocator's cache and the context.

    Where a runtime's memory cannot be measured, that of its whole process bounds it.
    """
    if not ran_on(row).is_accelerator:
        return int(row["resident_memory_bytes"] if row["peak_memory_bytes"] is None else row["peak_memory_bytes"])
    return int(row["reserved_memory_bytes"] + (row["context_memory_bytes"] or ASSUMED_CONTEXT_BYTES))


def is_too_large(row: Row) -> bool:
    return row["status"] in (Status.OOM, Status.TIMEOUT) or "SIGKILL" in (row["error"] or "")


def has_failed(row: Row) -> bool:
    """In a way that does not tell whether its size was too large, too small or not to blame."""
    return row["status"] != Status.OK and not is_too_large(row)


def largest_that_fits(fits: Callable[[int], bool], start: int, least: int, most: int) -> int | None:
    """Doubles or halves from `start` until the answer is bracketed, then bisects."""
    low, high, size = least - 1, most + 1, start  # low fits and high does not, if they were tried at all
    while high - low > 1:
        low, high = (size, high) if fits(size) else (low, size)
        size = min(2 * low, most) if high > most else max(least, (low + high) // 2)
    return low if low >= least else None


@dataclass
class Candidate:
    """One setting, and what is known of it. Sizes count in steps."""

    index: int
    name: str
    probes: dict[int, Row] = field(default_factory=dict)
    smallest: int | None = None  # that does not fail
    largest: int | None = None
    best: int | None = None  # the fitting size with the highest throughput
    dropped: str | None = None

    @property
    def rate(self) -> float:
        return 0.0 if self.best is None else work_rate(self.probes[self.best])


@dataclass(frozen=True)
class Rival:
    candidate: Candidate
    size: int


# Runs a stored experiment. With a rival it is measured in full, verified and paired; without, only quickly.
Probe = Callable[[Candidate, int, Rival | None], Row]


@dataclass(frozen=True)
class Tuning:
    candidates: Sequence[Candidate]
    winner: Row | None  # its confirming run
    note: str


class Tuner:
    """The first candidate is the plainest, and wins unless another is confirmed to be faster."""

    def __init__(
        self, names: Sequence[str], probe: Probe, limits: Limits, least: int, most: int, surely_enough: int = 64
    ) -> None:
        """A model that fails at every size up to `surely_enough` is taken to be broken."""
        self._candidates = [Candidate(index, name) for index, name in enumerate(names)]
        self._probe, self._limits, self._least, self._most = probe, limits, least, most
        self._surely_enough = min(most, max(surely_enough, 2 * least))

    def run(self) -> Tuning:
        anchor = None
        for candidate in self._candidates:
            if anchor is None:
                self._find_smallest(candidate)
                self._find_largest(candidate)
                anchor = candidate if candidate.largest else None
            else:
                assert anchor.best is not None
                candidate.probes[anchor.best] = self._probe(candidate, anchor.best, Rival(anchor, anchor.best))
        if anchor is None:
            if any(candidate.smallest for candidate in self._candidates):
                return Tuning(self._candidates, None, "No setting fits, even at the smallest size that works.")
            return Tuning(self._candidates, None, "No setting ran at any size that was tried.")
        for candidate in self._survivors(anchor):
            self._find_largest(candidate)
        return self._confirm(anchor)

    def _row(self, candidate: Candidate, size: int) -> Row:
        if size not in candidate.probes:
            candidate.probes[size] = self._probe(candidate, size, None)
        return candidate.probes[size]

    def _find_smallest(self, candidate: Candidate) -> None:
        """Batch normalisation cannot train on one item, and a convolution needs its kernel's length."""

        def may_be_too_small(size: int) -> bool:
            row = self._row(candidate, size)
            return has_failed(row) and row["status"] != Status.UNSUPPORTED  # which blames the setting

        failing = largest_that_fits(may_be_too_small, self._least, self._least, self._surely_enough)
        size = min(failing + 1, self._surely_enough) if failing else self._least
        if not has_failed(row := candidate.probes[size]):
            candidate.smallest = size
            return
        candidate.dropped = f"{row['status']}: {row['error']}"
        if row["status"] == Status.ERROR:  # which is the model's own, so the other settings would only repeat it
            self._surely_enough = self._least

    def _find_largest(self, candidate: Candidate) -> None:
        """Above a size that works, any failure is a bound, as at the limit of a kernel's 32-bit indices."""
        if candidate.smallest is None:
            return

        def fits(size: int) -> bool:
            return self._limits.broken_by(self._row(candidate, size)) is None

        start = max(filter(fits, candidate.probes), default=max(candidate.probes))
        candidate.largest = largest_that_fits(fits, start, candidate.smallest, self._most)
        if candidate.largest:
            candidate.best = max(filter(fits, candidate.probes), key=lambda size: work_rate(candidate.probes[size]))
        else:
            cause = self._limits.broken_by(candidate.probes[candidate.smallest])
            candidate.dropped = f"the smallest size does not fit ({cause})"

    def _survivors(self, anchor: Candidate) -> list[Candidate]:
        assert anchor.best is not None and anchor.smallest is not None
        screened = self._candidates[anchor.index + 1 :]
        rows = [candidate.probes[anchor.best] for candidate in screened]
        bar = _CLEAR_LOSS * max([1.0, *(row["speedup_low"] or 0 for row in rows if is_trusted(row))])
        for candidate, row in zip(screened, rows, strict=True):
            is_wrong = row["status"] == Status.MISMATCH and row["verification"] is not None
            if is_wrong or (
                row["status"] != Status.OK and self._row(candidate, anchor.smallest)["status"] != Status.OK
            ):
                candidate.dropped = f"{row['status']}: {row['error']}"
            elif row["speedup_high"] and row["speedup_high"] < bar:
                candidate.dropped = f"clearly slower ({row['speedup']:.2f}x)"
            else:
                candidate.smallest = anchor.smallest
        return [candidate for candidate in screened if not candidate.dropped]

    def _confirm(self, anchor: Candidate) -> Tuning:
        """The best of many noisy probes is partly luck, so it has to win again in a fresh paired measurement."""
        assert anchor.best is not None
        plain, note = Rival(anchor, anchor.best), ""
        for candidate in sorted(self._candidates, key=lambda candidate: -candidate.rate):
            if candidate.best is None or candidate.rate <= anchor.rate:
                break
            row = self._probe(candidate, candidate.best, plain)
            if is_trusted(row) and row["verdict"] == "faster" and not self._limits.broken_by(row):
                return Tuning(self._candidates, row, "")
            note = "No other setting was confirmed to be faster. "
        return self._confirm_size(anchor, note)

    def _confirm_size(self, anchor: Candidate, note: str) -> Tuning:
        fitting = [size for size, row in anchor.probes.items() if not self._limits.broken_by(row)]
        ranked = sorted(fitting, key=lambda size: -work_rate(anchor.probes[size]))
        for size, runner_up in zip(ranked, [*ranked[1:], ranked[-1]], strict=True):
            row = self._probe(anchor, size, Rival(anchor, runner_up))
            if is_trusted(row) and row["verdict"] != "slower" and not self._limits.broken_by(row):
                return Tuning(self._candidates, row, note.strip())
        return Tuning(self._candidates, None, "No size that had fitted also passed the confirming run.")
