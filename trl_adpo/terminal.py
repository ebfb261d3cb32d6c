"""Users' and models' text on a terminal."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.text import Text


def printable(text: str) -> str:
    """With no control code that a terminal would obey, and on one line."""
    return text if text.isprintable() else "".join(each if each.isprintable() else " " for each in text)


def plain(text: str) -> "Text":
    """Neither rich's markup nor a terminal's escape codes are obeyed."""
    from rich.text import Text

    return Text(printable(text))
