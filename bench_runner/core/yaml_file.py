"""Reads the text of a user's YAML file, however it was saved, and refuses what would not load quickly."""

import re
from pathlib import Path

import yaml

from bench_runner.core.errors import UsageError
from bench_runner.core.limits import MAX_NESTING, MAX_YAML_BYTES, MAX_YAML_VALUES
from bench_runner.core.text_file import text_of

SafeLoader: type[yaml.SafeLoader] = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# No-break spaces where YAML needs real ones, as in text copied from a web page.
_PASTED_SPACES = re.compile(r"(?:^|(?<=[:,-]))[ \xa0]+", re.MULTILINE)


def read_yaml_text(path: Path) -> str:
    """Returns a YAML file's text. Raises UsageError if it cannot be read, does not parse or is past a limit."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_YAML_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > MAX_YAML_BYTES:
        raise UsageError(f"{path} is larger than a config file's limit of {MAX_YAML_BYTES:,} bytes.")
    text = _PASTED_SPACES.sub(lambda match: " " * len(match[0]), text_of(raw))
    try:
        _check_size(text, path)
    except yaml.YAMLError as error:
        raise UsageError(describe_yaml_error(path, text, error)) from None
    return text


def describe_yaml_error(path: Path, text: str, error: yaml.YAMLError) -> str:
    """Returns the message for a YAML error, with its line if that is known."""
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"{path} is not valid YAML: {str(error).splitlines()[0]}."
    index = error.problem_mark.line
    message = f"{path}, line {index + 1}, is not valid YAML: {error.problem}."
    lines = text.split("\n")
    if index < len(lines) and "\t" in lines[index]:
        message += " Use spaces, not tabs."
    return message


def _check_size(text: str, path: Path) -> None:
    """Counts the values that the file expands to, from the parser's events, so that nothing is expanded."""
    total = 0
    open_nodes: list[tuple[str | None, int]] = []  # each one's anchor, and the total where it began
    size_of_anchor: dict[str | None, int] = {}
    for event in yaml.parse(text, SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            contains_itself = any(anchor == event.anchor for anchor, _ in open_nodes)
            if contains_itself:  # It would expand without end.
                total += MAX_YAML_VALUES + 1
            else:
                total += size_of_anchor.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            total += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            size_of_anchor[anchor] = total - before
        if total > MAX_YAML_VALUES:
            raise UsageError(f"{path} expands to more than the limit of {MAX_YAML_VALUES:,} values.")
        if len(open_nodes) > MAX_NESTING:
            raise UsageError(f"{path} nests deeper than the limit of {MAX_NESTING} levels.")
