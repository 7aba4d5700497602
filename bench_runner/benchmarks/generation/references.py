"""Finds the true text of each item: a recording's or picture's transcript, or the column after a prompt."""

import csv
import io
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from bench_runner.benchmarks.real_calls.files import Item
from bench_runner.core.text_file import text_of
from bench_runner.models.examples.source import Modality

_TEXT_COLUMNS = ("transcription", "transcript", "sentence", "text")


def with_references(items: Sequence[Item], path: str, modality: Modality) -> list[Item]:
    if modality == "text":
        if Path(path).suffix.lower() != ".tsv":
            return list(items)
        return [_prompt_and_reference(item.read()) for item in items]
    listed = cache(_listed_in)

    def transcript_of(file: Path) -> str | None:
        beside = file.with_suffix(".txt")
        if beside.is_file():
            return text_of(beside.read_bytes())
        return listed(file.parent).get(file) or listed(Path(path)).get(file)

    return [replace(item, reference=item.file and transcript_of(Path(item.file))) for item in items]


def _prompt_and_reference(line: str) -> Item:
    prompt, _, reference = line.partition("\t")
    return Item(partial(str, prompt.strip()), (len(prompt),), reference=reference.strip() or None)


def _listed_in(folder: Path) -> dict[Path, str]:
    """Returns the transcripts in a folder's metadata.csv, as Hugging Face's audio folders have it, by file."""
    file = folder / "metadata.csv"
    if not file.is_file():
        return {}
    transcripts = {}
    for row in csv.DictReader(io.StringIO(text_of(file.read_bytes()))):
        cells = {name.strip().lower(): cell for name, cell in row.items() if name and cell}
        text = next((cells[name] for name in _TEXT_COLUMNS if name in cells), None)
        if text and "file_name" in cells:
            transcripts[folder / cells["file_name"].strip()] = text
    return transcripts
