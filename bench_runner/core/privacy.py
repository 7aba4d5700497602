"""Takes the user's folders and secrets out of what is meant to be shared."""

import os
import re
from collections.abc import Sequence
from typing import Any

_FOLDERS = re.compile(r"(?<![\w/:.])~?/(?:[^/\s]+/)+(?=[^/\s])")

_HIDDEN = "HIDDEN"
# It goes by a name's end, so that --max-tokens, --tokenizer and --keypoints keep their values.
_SECRET_NAME = (
    r"(?:[\w.-]*(?:token|secret|passw(?:or)?d|passphrase|credentials?|(?:api|access|secret|private)key|authorization)"
    r"|(?:[\w.-]*[_.-])?(?:key|auth|pass|pwd))"
)
_SECRET_FLAG = re.compile(rf"-{_SECRET_NAME}", re.IGNORECASE)
_SECRET_SETTING = re.compile(rf"([+~]*{_SECRET_NAME}=).+", re.IGNORECASE | re.DOTALL)
_QUOTED = r"""(?:"[^"]*"|'[^']*')"""
# In each, the secret is what follows the first group.
_SECRETS_IN_TEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"""((?<![\w.-]){_SECRET_NAME}["']?\]?\s*[=:]\s*){_QUOTED}""",  # token="...", in code or JSON
        rf"((?<![\w.-])-{_SECRET_NAME}[= ])(?!-)(?:{_QUOTED}|\S+)",  # --token ..., within a shell's command
        rf"((?<![\w.-])(?-i:(?=[A-Z_\d]+=)){_SECRET_NAME}=)\S+",  # HF_TOKEN=..., likewise
        r"(://[^/\s:@]*:)[^/\s]+(?=@)",  # a URL's password
        r"(://)[^/\s:@]{16,}(?=@)",  # a token as its user
        rf"""([?&](?:{_SECRET_NAME}|[\w-]*signature|sig)=)[^&\s"']+""",
        r"(\bbearer )[\w.~+/=-]{8,}",
        r"()\b(?-i:(?:hf_|gh[pousr]_)[A-Za-z\d]{20,}|sk-[\w-]{20,}|AKIA[A-Z\d]{16})",  # known by their form
    )
]
_SHORTEST_SECRET_VARIABLE = 8


def without_secrets(text: str) -> str:
    """Returns code or a sentence with each token and password in it hidden, as far as its name or form shows it."""
    for name, value in os.environ.items():
        is_secret = len(value) >= _SHORTEST_SECRET_VARIABLE and re.fullmatch(_SECRET_NAME, name, re.IGNORECASE)
        if is_secret and not value.startswith("/"):
            text = text.replace(value, _HIDDEN)
    for pattern in _SECRETS_IN_TEXT:
        text = pattern.sub(rf"\g<1>{_HIDDEN}", text)
    return text


def command_without_secrets(words: Sequence[str]) -> list[str]:
    """Returns a command's words with each token and password hidden."""
    shown = []
    for previous, word in zip(["", *words], words, strict=False):
        setting = _SECRET_SETTING.fullmatch(word)
        if _SECRET_FLAG.fullmatch(previous) and not word.startswith("--"):
            shown.append(_HIDDEN)
        elif setting:
            shown.append(setting[1] + _HIDDEN)
        else:
            shown.append(without_secrets(word))
    return shown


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
