"""Comparisons as Markdown, for a comment on a pull request."""

from collections.abc import Sequence
from typing import TextIO

from bench_runner.comparing.comparison import Comparison, Gate
from bench_runner.report.comparisons import (
    FIELDS,
    changes_of,
    code_lines,
    culprit_lines,
    gate_lines,
    gate_summary,
    notes_of,
)
from bench_runner.report.markdown import code, escape, table_lines


def write_comment(stream: TextIO, comparisons: Sequence[Comparison], gate: Gate, footnote: str | None) -> None:
    lines = [comparison.as_line(gate.limit) for comparison in comparisons]
    blocks = [
        [f"### {escape(gate_summary(comparisons, gate)) if gate.is_set else 'B against A'}"],
        table_lines([field for field in FIELDS if any(map(field.text, lines))], lines),
        [f"- {escape(text)}" for text, _ in gate_lines(comparisons, gate)] if gate.is_set else [],
    ]
    for line in lines:
        if culprits := list(culprit_lines(line, code)):
            blocks += [[culprits[0]], [f"- {text.strip()}" for text in culprits[1:]]]
    details = [*code_lines(lines, code), *map(code, changes_of(comparisons))]
    blocks += [[f"> {escape(note)}"] for note in filter(None, [*notes_of(comparisons), footnote])]
    if details:
        blocks += [
            ["<details><summary>What ran, and what differs</summary>"],
            [f"- {text}" for text in details],
            ["</details>"],
        ]
    stream.write("\n\n".join("\n".join(block) for block in blocks if block) + "\n")
