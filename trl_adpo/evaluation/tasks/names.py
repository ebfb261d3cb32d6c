"""Finding which of a set of labels a text names."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from ...agreement import words


class NameFinder:
    """Matches whole words in any case. The longest name wins, so a tiger shark is no tiger."""

    def __init__(self, *tables: Mapping[str, Collection[str]]) -> None:
        """Each table gives every label's names. A name in an earlier table hides the same one in a later table."""
        self._labels: dict[tuple[str, ...], set[str]] = {}
        for table in reversed(tables):
            found = defaultdict(set)
            for label, names in table.items():
                for name in names:
                    found[_key(name)].add(label)
            self._labels |= found
        self._longest = max(map(len, self._labels), default=0)

    def mentions(self, text: str) -> list[set[str]]:
        """For each name in the text, the labels that have it."""
        said, found, at = _key(text), [], 0
        while at < len(said):
            lengths = range(min(self._longest, len(said) - at), 0, -1)
            length = next((length for length in lengths if said[at : at + length] in self._labels), 0)
            found += [self._labels[said[at : at + length]]] if length else []
            at += length or 1
        return found


def _key(text: str) -> tuple[str, ...]:
    return tuple(words(text.replace("_", " ")))
