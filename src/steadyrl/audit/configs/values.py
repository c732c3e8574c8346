"""The value of a command-line argument, as Hydra, OmegaConf and argparse would have it."""

import re
from contextlib import suppress
from typing import Any

from steadyrl.core.errors import InputError
from steadyrl.core.yaml_text import parse_yaml

_WORDS = {"true": True, "false": False, "null": None}
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,99}")
_FLOAT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def parse_value(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if len(text) < 100 and _FLOAT.fullmatch(text):
        return float(text)
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        return text[1:-1]
    if text.startswith(("[", "{")):
        with suppress(InputError):  # Hydra's {a:1} needs no space
            return parse_yaml(re.sub(r"([{,]\s*\w+):(?=[^\s/])", r"\1: ", text), "an argument").value
    return text
