"""Finds credentials in files that must still run afterwards.

`core/privacy.py` hides whatever may be a secret in text that is only shown. Here `pad_token="<pad>"` and
`key="state_dict"` have to stay, so a value must also look like a credential.
"""

import os
import re
import zipfile
from contextlib import suppress
from pathlib import Path

HIDDEN = "HIDDEN"

_FILE_NAME = re.compile(
    r"(^|[._-])(secrets?|credentials?|creds|token|passw(or)?ds?|(api|access|private)[_-]?keys?|service[_-]account"
    r"|netrc|htpasswd)([._-]|$)|^id_(rsa|dsa|ecdsa|ed25519)|^kaggle\.json$|^\.env|\.(env|pem|key|p12|pfx|jks)$",
    re.IGNORECASE,
)
_PASSWORD_NAME = r"(?:secret|passw(?:or)?d|passphrase|(?:api|access|secret|private)[_-]?key)"
_TOKEN_NAME = r"(?:token|credentials?|auth|authorization)"
_VARIABLE = re.compile(rf"{_PASSWORD_NAME}|{_TOKEN_NAME}$|_(key|pass|pwd)$", re.IGNORECASE)
_SHORTEST_VARIABLE = 8

_NOT_A_VARIABLES_NAME = r"(?!(?-i:[A-Z_]+)(?![\w-]))"
# For each ending of a name, the values that are taken for a credential.
_VALUES = {
    _PASSWORD_NAME: rf"""{_NOT_A_VARIABLES_NAME}(?![/$<{{%])[^\s"'{{}}]{{6,}}""",
    _TOKEN_NAME: rf"{_NOT_A_VARIABLES_NAME}(?!/)(?=[\w.~+/=-]*\d)(?=[\w.~+/=-]*[a-z])[\w.~+/=-]{{8,}}",
    "key": r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{20,}",
}
_ASSIGNED = r"""["']?\]?[ \t]*(?:: *str *=|[=:]|, *default *=)[ \t]*"""
# In each pattern, the credential is what follows the first group.
_QUOTED = [re.compile(rf"""({name}{_ASSIGNED}["']){value}(?=["'])""", re.IGNORECASE) for name, value in _VALUES.items()]
_BARE = [re.compile(rf"({name}[ \t]*[=:][ \t]*){value}(?!\S)", re.IGNORECASE) for name, value in _VALUES.items()]
_BY_FORM = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"()(?:hf_|gh[pousr]_)[A-Za-z\d]{16,}",
        r"()(?:github_pat_|glpat-|xox[abprs]-|AIza|(?<![A-Za-z])sk-(?=[\w-]*\d))[\w-]{20,}",
        r"()AKIA[A-Z\d]{16}",
        r"()-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*(?:-----END [A-Z ]*-----)?",
        r"""(://[^/\s:@{}"']*:)[^/\s{}"'@]+(?=@)""",  # a URL's password
        r"(://)[\w-]{16,}(?=@)",  # a token as its user
        r"(?i)([?&](?:[\w-]*(?:token|secret|signature|api_?key)|key|sig)=)[\w.~%+/=-]{8,}",
        r"([Bb]earer )(?=[\w.~+/=-]*\d)[\w.~+/=-]{8,}",
    )
]
_ASSIGNED_TEXT = re.compile(r"""([=:][ \t]*["'])[^\s"']{6,}(?=["'])""")
_MOST_PICKLE_BYTES = 2**26


def is_credentials_file(path: Path) -> bool:
    """Returns whether a file's name says that it is there to hold credentials."""
    return bool(_FILE_NAME.search(path.name))


def _without_known(text: str) -> str:
    """Hides the values of this environment's secret variables, and credentials that are known by their form."""
    for name, value in os.environ.items():
        may_be_a_word = value.isalpha() and value.islower() and len(value) < 2 * _SHORTEST_VARIABLE
        if len(value) >= _SHORTEST_VARIABLE and value[0] != "/" and not may_be_a_word and _VARIABLE.search(name):
            text = text.replace(value, HIDDEN)
    return _hide(_BY_FORM, text)


def _hide(patterns: list[re.Pattern[str]], text: str) -> str:
    for pattern in patterns:
        text = pattern.sub(rf"\g<1>{HIDDEN}", text)
    return text


def without_credentials(path: Path, content: bytes, is_code: bool) -> bytes:
    """Returns a text file's content with each credential hidden. All its other bytes stay."""
    patterns = list(_QUOTED)
    if not is_code:
        patterns += _BARE
    if is_credentials_file(path):
        patterns.append(_ASSIGNED_TEXT)
    text = _without_known(content.decode(errors="surrogateescape"))
    return _hide(patterns, text).encode(errors="surrogateescape")


def value_without_credentials(key: str, value: str) -> str:
    """Returns a config's value with each credential hidden."""
    for name, form in _VALUES.items():
        if re.search(f"{name}$", key, re.IGNORECASE) and re.fullmatch(form, value, re.IGNORECASE):
            return HIDDEN
    return _hide([*_QUOTED, *_BARE], _without_known(value))


def holds_credential(path: Path) -> bool:
    """Returns whether a file that cannot be changed has a credential: in torch's pickle, or in a model's config."""
    contents = []
    if path.name.endswith("config.json"):
        contents.append(path.read_bytes())
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        pickles = [member for member in archive.infolist() if member.filename.endswith("data.pkl")]
        contents += [archive.read(member) for member in pickles if member.file_size <= _MOST_PICKLE_BYTES]
    texts = [content.decode(errors="surrogateescape") for content in contents]
    return any(_without_known(text) != text for text in texts)
