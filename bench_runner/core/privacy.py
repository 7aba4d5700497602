"""Takes the user's folders out of what is meant to be shared."""

import re
from typing import Any

_FOLDERS = re.compile(r"(?<![\w/:.])~?/(?:[^/\s]+/)+(?=[^/\s])")


def without_paths(value: Any) -> Any:
    """Returns a JSON value with each absolute path in it, also within a sentence, cut to its last name."""
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_paths(item) for item in value]
    if not isinstance(value, str):
        return value
    if value.startswith("/") and ". " not in value:  # The whole text is a path, which may hold spaces.
        return value.rstrip("/").rpartition("/")[2]
    return _FOLDERS.sub("", value)
