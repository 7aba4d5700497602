"""Turns what was observed into a short, ranked list of findings."""

from dataclasses import replace

from bench_runner.profiling.findings.causes import compiling, device, inputs, lines, loader, modes, ranks, threads
from bench_runner.profiling.findings.evidence import Evidence
from bench_runner.profiling.findings.process import Process, brief
from bench_runner.profiling.findings.source import Sources
from bench_runner.profiling.profile import Finding, Profile
from bench_runner.scripts.place import Place

MOST_FINDINGS = 6
_RULES = (
    modes.training_mode_left_on,
    modes.gradients_left_on,
    modes.anomaly_detection,
    loader.starved_loaders,
    device.device_waits,
    inputs.item_by_item,
    inputs.padding,
    threads.too_many_threads,
    compiling.recompiles,
    compiling.graph_breaks,
    compiling.python_bound,
    lines.slow_lines,
)
# The second kind is then a symptom of the first.
_EXPLAINS = {
    ("item_by_item", "python_bound"),
    ("too_many_threads", "python_bound"),
    ("element_reads", "python_bound"),
    ("device_wait", "python_bound"),
    ("model_rebuilt", "recompiles"),
}
_CHANGES_RESULTS = "training_mode_in_inference"


def find(profile: Profile, evidence: list[Evidence]) -> list[Finding]:
    """Returns the findings, the largest first."""
    sources = Sources()
    timed_ranks = {rank.rank for rank in profile.ranks if rank.steps}
    processes = [Process(profile, part, sources) for part in evidence if part.rank in timed_ranks and part.timed_s]
    found: dict[tuple[str, str, int], Finding] = {}
    for process in processes:
        # Ranks run side by side, so a cause costs what it costs the slowest of them.
        for finding in _findings_of(process):
            key = (finding.kind, finding.file, finding.line)
            if key not in found or finding.share > found[key].share:
                found[key] = finding
    findings = list(found.values())
    straggler = ranks.straggler(processes)
    if straggler is not None:
        findings = _with_straggler(findings, straggler)
    findings.sort(key=lambda finding: -finding.share)
    return [
        finding for index, finding in enumerate(findings) if index < MOST_FINDINGS or finding.kind == _CHANGES_RESULTS
    ]


def _findings_of(process: Process) -> list[Finding]:
    joined: dict[tuple[str, str, int], Finding] = {}
    for finding in sorted((found for rule in _RULES for found in rule(process)), key=lambda found: -found.share):
        # Several call sites, such as those of training and validation, may lead to one line to edit.
        key = (finding.kind, finding.file, finding.line)
        if key in joined:
            finding = replace(joined[key], share=min(1.0, joined[key].share + finding.share))
        joined[key] = finding
    kinds = {finding.kind for finding in joined.values()}
    symptoms = {symptom for cause, symptom in _EXPLAINS if cause in kinds}
    breaks = {(finding.file, finding.line) for finding in joined.values() if finding.kind == "graph_break"}
    return [
        finding
        for finding in joined.values()
        if finding.kind not in symptoms
        and (finding.kind == "graph_break" or (finding.file, finding.line) not in breaks)
    ]


def _with_straggler(findings: list[Finding], straggler: Finding) -> list[Finding]:
    """Puts the straggler in place of the finding about its slow line, and takes over that one's fix."""
    line = f"({brief(Place(straggler.file, straggler.line))})"
    others = []
    for finding in findings:
        if (finding.file, finding.line) == (straggler.file, straggler.line) or line in finding.what:
            straggler = replace(straggler, fix=f"{straggler.fix} {finding.fix}")
        else:
            others.append(finding)
    return [*others, straggler]
