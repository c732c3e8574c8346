"""Lists and dicts that a table holds as text: as JSON, or as pandas writes them."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

MAX_PYTHON_CHARACTERS = 2_000_000  # Python's parser needs far more memory than JSON's
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from)\1\s*:|\s*\[\{'.*'role':""", re.IGNORECASE)


def structured(text: str) -> Any:
    """The list or dict that the text spells, or else the text."""
    if text.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if len(text) <= MAX_PYTHON_CHARACTERS:
                return ast.literal_eval(text.strip().replace("}\n {", "}, {"))  # numpy prints no commas
    return text


def as_prompt(text: str) -> Any:
    """Messages, if the text spells them."""
    starts_like_messages = _MESSAGES.match(text)
    value = structured(text) if starts_like_messages or (text.startswith("[") and "role" in text) else text
    if isinstance(value, list) and any(isinstance(item, dict) and "role" in map(_lowered, item) for item in value):
        return value
    if starts_like_messages and text.rstrip().endswith(("]", "...")):
        raise ValueError(
            "the prompt looks like a list of messages, but cannot be read as one. "
            "Save it as JSON, with `role` and `content`."
        )
    return text


def _lowered(key: object) -> str:
    return str(key).lower()
