"""JSON in pydantic's parser. Python's takes over for what that refuses."""

import json
from typing import Any

import pydantic_core


def loads(data: bytes) -> Any:
    try:
        return pydantic_core.from_json(data)
    except ValueError:  # such as the lone surrogates that stand for a file name which is not UTF-8
        return json.loads(data)


def dumps(value: Any) -> str:
    try:
        return pydantic_core.to_json(value).decode()
    except ValueError:
        return json.dumps(value, separators=(",", ":"))
