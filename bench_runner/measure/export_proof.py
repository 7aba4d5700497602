"""Verifies and times an export from its folder, against the original model that the folder holds."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from bench_runner.analysis.judging import Judgement
from bench_runner.config.baseline import original_of, without_step_settings
from bench_runner.config.config import Config
from bench_runner.config.setting import REFERENCE, Setting
from bench_runner.config.task_limits import limits_of
from bench_runner.measure.pairing import measure_pairs
from bench_runner.measure.speedup import speedup_columns
from bench_runner.measure.subject import Site, Subject
from bench_runner.measure.verification import judged, tolerance_of, widened_kinds
from bench_runner.protocol import Compared, ExportSide, Findings, Requests
from bench_runner.specs.columns import ByColumn

# A lossy setting's limits hold for many samples together. A call or two of other sizes may lie this much further out.
_ROOM_FOR_FEW = 3


class ExportProof(ExitStack):
    """Its processes share one compile cache. That starts empty, as on a user's next machine."""

    def __init__(self, config: Config, benchmark: str, folder: Path, site: Site) -> None:
        """`config` is the one that was exported."""
        super().__init__()
        self.config, self.benchmark, self.folder, self.site = config, benchmark, folder, site
        self._reference, self._baseline, self._export = map(self._subject, ("reference", "baseline", "export"))

    def verify(self, has_other_sizes: bool) -> tuple[ByColumn, str | None]:
        """The figures, and what is wrong if anything is."""
        config, tolerance = self.config, tolerance_of(self.config, self.site.device)
        is_lossy = config.is_lossy(self.benchmark)
        compared, judgement = self._compare("claim", None if is_lossy else tolerance)
        columns = compared["columns"]
        problem = limits_of(config).shortfall(compared) if judgement is None else _problem(judgement)
        if problem or not has_other_sizes:
            return columns, problem
        if is_lossy:
            tolerance = max(tolerance, _ROOM_FOR_FEW * max(one["error"] for one in compared["findings"].values()))
        judgement = self._compare("other sizes", tolerance)[1]
        problem = _problem(judgement) if judgement else None
        return columns, problem and f"On inputs of other sizes: {problem}"

    def time(self) -> ByColumn:
        pairing = measure_pairs(self._baseline, self._export, self.config.timing)
        return speedup_columns(pairing) | {"time_s": pairing.time_s(1)}

    def _subject(self, side: Any) -> Subject:
        """The export's process keeps PyTorch's own threads, as a user's would."""
        config = original_of(self.config).with_setting(REFERENCE if side == "reference" else Setting())
        config = without_step_settings(config).model_copy(
            update={"memory_limit": None, "workdir": str(self.site.pool.scratch_dir), "world_size": 1}
        )
        if side == "export":
            options = config.suite[self.benchmark].model_copy(update={"threads": None})
            config = config.model_copy(update={"threads": "auto", "suite": {self.benchmark: options}})
        own: ExportSide = {"folder": str(self.folder), "side": side, "calls": "claim"}
        return self.enter_context(Subject(config, self.benchmark, self.site, own))

    def _compare(self, calls: Any, tolerance: float | None) -> tuple[Compared, Judgement | None]:
        """With no tolerance it takes the measures of the task, and judges nothing."""

        def ask(subject: Subject, request: Any, *arguments: Any) -> Any:
            build = subject.build if tolerance else subject.build | {"samples": "any"}
            build["export"] = build["export"] | {"calls": calls}
            with subject.worker(f"the {build['export']['side']}'s output for the {calls}") as worker:
                return worker.call(request, build, scratch, *arguments)

        def control(jitter_share: float, seed: int) -> Findings:
            return ask(self._reference, Requests.check, jitter_share, seed)["findings"]

        with tempfile.TemporaryDirectory(dir=self.site.pool.scratch_dir) as scratch:
            ask(self._reference, Requests.reference)
            compared: Compared = ask(self._export, Requests.check)
            if tolerance is None:
                return compared, None
            found, widened = compared["findings"], widened_kinds(self.config, self.benchmark)
            return compared, judged(self.config, self.benchmark, self.site.device, found, control, tolerance, widened)


def _problem(judgement: Judgement) -> str | None:
    unstable = "The model differs from itself between two eager runs, so the export cannot be verified."
    return judgement.problem or (unstable if judgement.is_unstable else None)
