"""What `test`, `[` and `[[` would answer; None where that depends on the machine."""

import fnmatch
import operator
from collections.abc import Sequence

from steadyrl.audit.configs.shell.text import Word

_ORDERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def holds(words: Sequence[Word]) -> bool | None:
    for joints, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        cuts = [at for at, word in enumerate(words) if word.text in joints]
        if cuts:
            answers = {
                holds(words[start + 1 : end]) for start, end in zip([-1, *cuts], [*cuts, len(words)], strict=True)
            }
            return decisive if decisive in answers else None if None in answers else not decisive
    negations = next((at for at, word in enumerate(words) if word.text != "!"), 0)
    answer = _simple(words[negations:])
    return None if answer is None else answer != negations % 2


def _simple(words: Sequence[Word]) -> bool | None:
    # As with ${X:-default}, a variable that the script does not set is taken to be unset.
    if any(piece.unknown and not piece.unknown.variable for word in words for piece in word.pieces):
        return None
    match ["".join(piece.text for piece in word.pieces if not piece.unknown) for word in words]:
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", text]:
            return not text
        case [left, "=" | "==" | "!=" as sign, right] if not any(word.unknown for word in words):
            return fnmatch.fnmatchcase(left, right) != (sign == "!=")
        case [left, sign, right] if sign in _ORDERS and all(
            s.lstrip("-").isdecimal() and len(s) < 19 for s in (left, right)
        ):
            return bool(_ORDERS[sign](int(left), int(right)))
    return None
