"""Splits a study's rows into a chart's series, and gives each a colour and a style."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench_runner.core.row import Row
from bench_runner.report.study import Study

MAX_COLOURS = 8
MAX_STYLES = 4


@dataclass(frozen=True)
class Series:
    """Rows that agree in all of a chart's other keys."""

    rows: list[Row]
    colour: int
    colour_values: dict[str, str]  # by key
    style: int
    style_values: dict[str, str]


def series_of(study: Study, rows: Sequence[Row], keys: Sequence[str], by: str | None = None) -> list[Series]:
    """A series for each combination of the keys.

    The colour goes by one key and the style by the others, if there are enough of both. Otherwise each series has its
    own colour, which may then exceed `MAX_COLOURS`.
    """
    keys = [key for key in keys if key == by or len(study.grouped(rows, [key])) > 1]
    most_varied = sorted(keys, key=lambda key: -len(study.grouped(rows, [key])))
    colour_keys = [by] if by else most_varied[:1]
    style_keys = [key for key in keys if key not in colour_keys]
    colours = _combinations(study, rows, colour_keys)
    styles = _combinations(study, rows, style_keys)
    if len(colours) > MAX_COLOURS or len(styles) > MAX_STYLES:
        colour_keys = keys
        style_keys = []
        colours = _combinations(study, rows, keys)
        styles = {(): 0}

    all_series = []
    for group in study.grouped(rows, keys).values():
        colour = study.texts(group[0], colour_keys)
        style = study.texts(group[0], style_keys)
        series = Series(
            rows=group,
            colour=colours[colour],
            colour_values=dict(zip(colour_keys, colour, strict=True)),
            style=styles[style],
            style_values=dict(zip(style_keys, style, strict=True)),
        )
        all_series.append(series)
    return sorted(all_series, key=lambda series: (series.colour, series.style))


def _combinations(study: Study, rows: Sequence[Row], keys: Sequence[str]) -> dict[tuple[str, ...], int]:
    """The number of each combination of the keys' values, in their order."""
    ranks = [{text: rank for rank, text in enumerate(study.levels(key))} for key in keys]

    def order(texts: tuple[str, ...]) -> list[int]:
        return [rank_of[text] for rank_of, text in zip(ranks, texts, strict=True)]

    return {texts: number for number, texts in enumerate(sorted(study.grouped(rows, keys), key=order))}
