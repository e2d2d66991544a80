"""Cutting a text into pieces where a reader would pause."""

import re

POINTS_BACK = re.compile(r"\b(?:he|she|it|they|him|her|them|his|its|their|that|this|those|these)\b", re.IGNORECASE)
_SPACE = re.compile(r"\s*")
# Best first. The greedy `.*` finds the last break of its kind, and only ever looks at one window.
_BREAKS = [
    re.compile(rf".*{pattern}", re.DOTALL)
    for pattern in (r"\n[ \t\r]*\n", r"""(?:\n|[.!?…]["'”’)\]]?\s|[。！？])""", r"\s")
]


def split_text(text: str, max_chars: int) -> list[str]:
    """Stripped pieces of at most `max_chars`, cut at a paragraph's end, else a sentence's or line's, else a word's.

    Only white space is dropped. A break in the first quarter of a piece is passed over, so that a heading stays with
    its text and the time stays linear.
    """
    if max_chars < 1:
        raise ValueError("max_chars must be at least 1")
    text = text.strip()
    pieces, start = [], 0
    while len(text) - start > max_chars:
        limit = start + max_chars
        found = (pattern.match(text, start + max_chars // 4, limit + text[limit].isspace()) for pattern in _BREAKS)
        stop = next((match.end() for match in found if match), limit)
        pieces.append(text[start:stop].rstrip())
        start = _SPACE.match(text, stop).end()  # type: ignore[union-attr]
    return [*pieces, text[start:]] if text else []
