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
    """Writes a heading, the table, the gate's verdicts, the culprits, the notes, and the details folded away."""
    lines = [comparison.as_line(gate.limit) for comparison in comparisons]
    heading = escape(gate_summary(comparisons, gate)) if gate.is_set else "B against A"
    filled_fields = [field for field in FIELDS if any(map(field.text, lines))]
    blocks = [[f"### {heading}"], table_lines(filled_fields, lines)]
    if gate.is_set:
        blocks.append([f"- {escape(text)}" for text, _ in gate_lines(comparisons, gate)])
    for line in lines:
        culprits = list(culprit_lines(line, code))
        blocks.append(culprits[:1])
        blocks.append([f"- {text.strip()}" for text in culprits[1:]])
    blocks += [[f"> {escape(note)}"] for note in filter(None, [*notes_of(comparisons), footnote])]
    details = [*code_lines(lines, code), *map(code, changes_of(comparisons))]
    if details:
        blocks.append(["<details><summary>What ran, and what differs</summary>"])
        blocks.append([f"- {text}" for text in details])
        blocks.append(["</details>"])
    stream.write("\n\n".join("\n".join(block) for block in blocks if block) + "\n")
