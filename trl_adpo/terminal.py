"""Users' and models' text on a terminal."""

from rich.text import Text


def plain(text: str) -> Text:
    """Neither rich's markup nor a terminal's escape codes are obeyed."""
    return Text("".join(character if character.isprintable() else " " for character in text))
