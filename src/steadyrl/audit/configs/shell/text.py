"""Shell text that remembers where each part of it was written, and which parts cannot be known."""

from dataclasses import dataclass, replace

from steadyrl.audit.configs.settings import Origin, Unknown

GAP = "\ufffd"  # stands for an unknown part wherever text is matched
MAX_SPELLING = 2000


@dataclass(frozen=True)
class Piece:
    text: str
    origin: Origin
    unknown: Unknown | None = None


@dataclass(frozen=True)
class Word:
    pieces: tuple[Piece, ...] = ()

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    @property
    def unknown(self) -> Unknown | None:
        return next((piece.unknown for piece in self.pieces if piece.unknown), None)

    @property
    def spelling(self) -> str:
        def shown(piece: Piece) -> str:
            if piece.unknown is None:
                return piece.text
            return piece.unknown.spelled

        return "".join(map(shown, self.pieces))

    def origin_at(self, offset: int = 0) -> Origin:
        """The first place in a file from there on, since a path may start with $HOME."""
        later = [piece.origin for piece in self.pieces if (offset := offset - len(piece.text)) < 0]
        if later:
            return next((origin for origin in later if origin.line), later[0])
        return self.pieces[-1].origin

    def after(self, offset: int) -> "Word":
        kept = []
        for piece in self.pieces:
            if offset < len(piece.text):
                kept.append(Piece(piece.text[max(0, offset) :], piece.origin, piece.unknown))
            offset -= len(piece.text)
        return Word(tuple(kept) or (Piece("", self.pieces[-1].origin),))


Value = tuple[Word, ...]  # a variable: one word, or an array's


def known(text: str, origin: Origin) -> Word:
    return Word((Piece(text, origin),))


def gap(unknown: Unknown, origin: Origin, spelling: str | None = None) -> Word:
    unknown = replace(unknown, spelling=spelling[:MAX_SPELLING]) if spelling else unknown
    return Word((Piece(GAP, origin, unknown),))


def spaced(words: Value, origin: Origin, separator: str = " ") -> Word:
    pieces = [piece for word in words for piece in (Piece(separator, origin), *word.pieces)]
    return Word(tuple(pieces[1:]) or (Piece("", origin),))
