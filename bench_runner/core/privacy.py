"""Takes the user's folders out of what is meant to be shared."""

import re
from typing import Any

_FOLDERS = re.compile(r"(?<![\w/:.])~?/(?:[^/\s]+/)+(?=[^/\s])")


def without_paths(value: Any) -> Any:
    """Each absolute path in it, also within a sentence, is cut to its last name."""
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    if not isinstance(value, str):
        return value
    if value.startswith("/") and ". " not in value:  # It may hold spaces.
        return value.rstrip("/").rpartition("/")[2]
    return _FOLDERS.sub("", value)
