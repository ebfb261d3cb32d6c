"""JSON Lines and CSV files as datasets.

`datasets` can open both, but it guesses types: the answer "2020-01-01" becomes a time, and "None" or "007" in a CSV
file is lost. It also cannot name a row's line. So the standard library parses them, and values stay as written.
"""

import csv
import gc
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import datasets
import pyarrow
from datasets import Dataset
from datasets.fingerprint import generate_random_fingerprint

from ..files import Json, read_text
from .columns import PLACE, role_of

Rows = Iterable[tuple[str, Json]]  # each with its place in the file

_DELIMITERS = ",;\t|"
_LINES_ABOVE_A_HEADER = 20
_MOST_COLUMNS = 1000


@contextmanager
def without_collection() -> Iterator[None]:
    """Rows hold no cycles, and looking for some while millions are made takes longer than making them."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@without_collection()
def to_dataset(rows: Rows) -> Dataset:
    columns: dict[str, list] = {PLACE: []}
    for count, (place, row) in enumerate(rows):
        columns[PLACE].append(place)
        for name, value in row.items():
            if (column := columns.get(name)) is None:
                column = columns[name] = []
                if len(columns) > _MOST_COLUMNS:
                    raise ValueError(f"The data has more than {_MOST_COLUMNS} columns, so it is not a list of rows.")
            if len(column) < count:
                column += [None] * (count - len(column))
            if name != PLACE:
                column.append(value)
    count = len(columns[PLACE])
    return from_columns({name: values + [None] * (count - len(values)) for name, values in columns.items()})


def from_columns(columns: dict[str, list]) -> Dataset:
    arrays, features = {}, datasets.Features()
    for name, values in columns.items():
        if (array := _plain_array(values)) is None:
            features[name] = datasets.Json()
            array = pyarrow.array([None if value is None else json.dumps(value) for value in values], features[name]())
        else:
            features |= datasets.Features.from_arrow_schema(pyarrow.schema({name: array.type}))
        arrays[name] = array
    # Left to itself, `datasets` would hash the whole table.
    info = datasets.DatasetInfo(features=datasets.Features(features))
    return Dataset(pyarrow.table(arrays), info, fingerprint=generate_random_fingerprint())


def _plain_array(values: list) -> pyarrow.Array | None:
    """`None` where Arrow would refuse or convert some value, as in a list of messages."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {list}:
        kinds = set(map(type, chain.from_iterable(filter(None, values))))
    try:
        return pyarrow.array(values) if len(kinds) <= 1 and kinds <= {str, int, float, bool} else None
    except (OverflowError, UnicodeEncodeError):
        return None


def csv_rows(path: Path, image_column: str | None = None) -> Iterator[tuple[str, Json]]:
    """The header is the first line that names an image column, and its delimiter is the file's."""
    text = read_text(path)
    delimiter, above = _find_header(path, text, image_column)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = (cells for cells in reader if reader.line_num > above)
        header = [name.strip() for name in next(rows)]
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise ValueError(f"{path}, line {above + 1}: the column `{twice[0]}` is there twice.")
        unnamed = [at for at, name in enumerate(header) if not name and at]  # the first is pandas' index
        for cells in rows:
            if any(cell.strip() for cell in (*cells[len(header) :], *(cells[at] for at in unnamed if at < len(cells)))):
                raise ValueError(
                    f"{path}, line {reader.line_num}: a cell has no column name. "
                    f"Quote any text that holds {delimiter!r}."
                )
            if any(map(str.strip, cells)):
                yield (
                    f"line {reader.line_num}",
                    {key: cell or None for key, cell in zip(header, cells, strict=False) if key},
                )
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: not valid CSV ({error}).") from error


def _find_header(path: Path, text: str, image_column: str | None) -> tuple[str, int]:
    lines = text[:100_000].split("\n")[:_LINES_ABOVE_A_HEADER]
    for above, line in enumerate(lines):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if any(role_of(name) == "image" or name.strip() == image_column for name in names):
                return delimiter, above
    raise ValueError(
        f"No images were found in {path}: it needs a header with `image`, and starts with {lines[0][:80]!r}. "
        "Name the right column with `--columns image=NAME`."
    )
