"""A table in LaTeX, in which users' text stays text. It needs only the booktabs package."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby

from bench_runner.report.paper.table import Cell, Heading, Table
from bench_runner.report.text import on_one_line

_SPELLINGS = {
    **{special: f"\\{special}" for special in "#$%&_{}"},
    **{bracket: f"{{{bracket}}}" for bracket in "[]*"},  # which the end of the line above would take as its own
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "≥": r"$\geq$",
    "≤": r"$\leq$",
    "°": r"$^\circ$",
    "\N{MICRO SIGN}": r"$\mu$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{EN DASH}": r"\textendash{}",
    **{
        unicodedata.lookup(f"GREEK {case} LETTER {name.upper().replace('LAMBDA', 'LAMDA')}"): f"$\\{name}$"
        for case, names in (
            ("SMALL", "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu"),
            ("SMALL", "nu xi pi rho sigma tau upsilon phi chi psi omega"),
            ("CAPITAL", "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"),
        )
        for name in names.split()
    },
}
_IN_EVERY_FONT = re.compile(r"[ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]")
_LIGATURE = re.compile(r"([-',])(?=\1)")
_ONLY_IN_T1 = "«»\u201a„\u2039\u203aÐÞðþĄąĐđĘęĮįŊŋŲųǪǫǬǭ\u02db"
# XeLaTeX and LuaLaTeX take any character. pdfLaTeX takes those that the document has set up, and else shows the code.
_CHARACTER_MACRO = (
    r"\providecommand{\benchchar}[2]{\ifdefined\Umathchar#2\else"
    r"\ifcsname u8:\detokenize{#2}\endcsname#2\else{[}U+#1{]}\fi\fi}"
)
_SHRINK_TO_FIT = (
    r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi\noindent\usebox0"
)
_DIGIT_EM = 0.5
_POINT_EM = 0.28
_INTERVAL_EM = 1.45  # of its space and its sign or brackets
_NARROW = 45  # the characters in a line that surely fits one of a paper's two columns


def escape(text: str) -> str:
    """The text on one line, as LaTeX that prints it."""
    characters = unicodedata.normalize("NFC", on_one_line(text))
    return _LIGATURE.sub(r"\1{}", "".join(map(_spelled, characters)))


def _spelled(character: str) -> str:
    if character in _SPELLINGS:
        return _SPELLINGS[character]
    if _IN_EVERY_FONT.match(character):
        return character
    if not character.isprintable():
        return f"{{[}}U+{ord(character):04X}{{]}}"
    command = f"\\benchchar{{{ord(character):04X}}}{{{character}}}"
    if character in _ONLY_IN_T1:
        return f"{{\\ifdefined\\Umathchar\\else\\fontencoding{{T1}}\\selectfont\\fi{command}}}"
    return command


def latex_lines(table: Table) -> list[str]:
    """A tabular with its notes, to `\\input` in a table environment."""
    if not table.lines:
        return []
    is_wide = _width(table) > _NARROW
    alignments = "".join("r" if heading.is_number else "l" for heading in table.headings)
    columns = [_column(heading, cells) for heading, *cells in zip(table.headings, *table.lines, strict=True)]
    lines = [
        f"\\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        *_heading_lines(table, is_stacked=is_wide),
        r"\midrule",
        *map(_line, zip(*columns, strict=True)),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    if is_wide:
        lines = [r"\sbox0{%", *lines[:-1], lines[-1] + "}%", _SHRINK_TO_FIT]
    notes = [*map(escape, table.notes)]
    notes += [f"\\textsuperscript{{{letter}}}{escape(note)}" for letter, note in table.footnotes.items()]
    lines += [r"\par\smallskip{\footnotesize\raggedright\noindent", *notes, r"\par}"]
    if any(r"\benchchar" in line for line in lines):
        lines.insert(0, _CHARACTER_MACRO + "%")
    return [r"% Needs \usepackage{booktabs}. With graphicx, a table that is too wide shrinks to fit.", *lines]


def _width(table: Table) -> int:
    width = 0
    for heading, *cells in zip(table.headings, *table.lines, strict=True):
        texts = [heading.pivot_value or heading.text, *(cell.text + cell.interval for cell in cells)]
        width += max(map(len, texts)) + 2
    return width


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _heading_lines(table: Table, is_stacked: bool) -> Iterator[str]:
    """Yields one line of headings, or two: a pivot's values and a wide table's units go below the names."""
    if not (table.pivot_name or (is_stacked and any(heading.unit for heading in table.headings))):
        yield _line([_heading(heading.text, heading) for heading in table.headings])
        return
    has_one_figure = len({heading.text for heading in table.headings if heading.pivot_value}) == 1
    upper = []
    lower: list[str] = []
    rules = []
    for (text, is_pivoted), group in groupby(table.headings, lambda heading: (heading.text, bool(heading.pivot_value))):
        headings = list(group)
        if is_pivoted:
            title = f"{text} by {table.pivot_name}" if has_one_figure else text
            has_numbers = any((heading.pivot_value or "")[0].isdigit() for heading in headings)
            prefix = f"{table.pivot_name} " if has_numbers and not has_one_figure else ""
            rules.append(f"\\cmidrule(lr){{{len(lower) + 1}-{len(lower) + len(headings)}}}")
            upper.append(f"\\multicolumn{{{len(headings)}}}{{c}}{{{escape(title)}}}")
            lower += [_heading(f"{prefix}{heading.pivot_value}", heading) for heading in headings]
        else:
            upper += [_heading(heading.name, heading) if heading.unit else "" for heading in headings]
            lower += [_heading(f"({heading.unit})" if heading.unit else heading.name, heading) for heading in headings]
    yield _line(upper)
    yield from rules
    yield _line(lower)


def _heading(text: str, heading: Heading) -> str:
    """A figure's heading is centred, since its numbers end at different places."""
    if heading.unit or heading.pivot_value:
        return f"\\multicolumn{{1}}{{c}}{{{escape(text)}}}"
    return escape(text)


def _column(heading: Heading, cells: Sequence[Cell]) -> list[str]:
    """A column's cells. Numbers are padded so that their decimal points stand in line."""
    tails = [_tail_em(cell) if heading.is_number else None for cell in cells]
    longest = max(filter(None, tails), default=0)
    paddings = ["" if tail is None else _space(longest - tail) for tail in tails]
    return [_cell(cell, heading) + padding for cell, padding in zip(cells, paddings, strict=True)]


def _tail_em(cell: Cell) -> float | None:
    """The width of what follows a number's whole part. None for words."""
    number = re.fullmatch(r"(?:≥ )?-?[\d,]+(\.\d+)?", cell.text)
    if not number:
        return None
    tail = (number[1] or "") + cell.interval
    width = _DIGIT_EM * sum(map(str.isalnum, tail)) + _POINT_EM * tail.count(".")
    return width + _INTERVAL_EM if cell.interval else width


def _space(width_em: float) -> str:
    digits, rest = divmod(round(4 * width_em), 2)
    return r"\quad" * (digits // 2) + r"\enspace" * (digits % 2) + r"\;" * rest + ("{}" if digits or rest else "")


def _cell(cell: Cell, heading: Heading) -> str:
    text = escape(cell.text)
    if heading.is_number and text.startswith("-"):
        text = "$-$" + text.removeprefix("-")
    if cell.is_best:
        text = f"\\textbf{{{text}}}"
    if cell.interval:
        text += " " + escape(cell.interval)
    if cell.marks:
        text += f"\\rlap{{\\textsuperscript{{{''.join(cell.marks)}}}}}"  # It takes no room, so the digits stay in line.
    return text
