"""Reading JSON with errors that name the line, and writing so that a kill never leaves half a file."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

Json = dict[str, Any]  # an object as a JSON file holds it
_FULL_DISK = re.compile("No space left|quota exceeded|File too large|not enough space|file write failed|unexpected pos")


def expanded(path: str | os.PathLike[str]) -> str:
    """A path or a Hub name as text, with `~` as the home folder. Unlike `Path`, it keeps a leading `./`."""
    return os.path.expanduser(os.fspath(path))  # noqa: PTH111


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}).") from error


def read_json_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each object of a JSON Lines file, or of a JSON array, with its place for error messages."""
    text = read_text(path)
    if text.lstrip().startswith("["):
        rows = ((f"row {number}", row) for number, row in enumerate(read_json(path), start=1))
    else:
        lines = ((f"line {number}", line) for number, line in enumerate(text.split("\n"), start=1))
        rows = ((place, _parse_line(line, path, place)) for place, line in lines if line.strip())
    for place, row in rows:
        if not isinstance(row, dict):
            raise ValueError(f"{path}, {place}: expected a JSON object, found {type(row).__name__}.")
        yield place, row


def _parse_line(line: str, path: Path, place: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, {place}: expected one JSON object a line ({error.msg}).") from error


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` when the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with atomic_file(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} already holds files. Choose another output_dir, or remove it.")


@contextmanager
def writing(place: Path) -> Iterator[None]:
    """A full disk gets one line. Safetensors and torch report it in errors of their own."""
    try:
        yield
    except Exception as error:
        if not _FULL_DISK.search(str(error)):
            raise
        raise OSError(f"Could not write to {place}: the disk is full. What was saved before is unharmed.") from error


class FolderLock:
    """Keeps two runs from writing to one folder. The system releases it if its holder is killed."""

    def __init__(self, file: Path, folder: Path) -> None:
        self._file, self._folder, self._lock = file, folder, FileLock(file, blocking=False)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Its holder may take it again."""
        try:
            with writing(self._folder):
                self._lock.acquire()
        except Timeout as error:
            raise FileExistsError(f"Another run is writing to {self._folder}. Choose another folder.") from error
        try:
            yield
        finally:
            if self._lock.lock_counter == 1:
                with suppress(OSError):
                    self._file.unlink()
            self._lock.release()


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `folder`, which must be absent or empty, when the block succeeds."""
    target = folder.resolve()
    scratch = target.with_name(f".{target.name}.partial")
    with FolderLock(target.with_name(f".{target.name}.lock"), folder).held(), writing(folder):
        require_empty(folder)
        shutil.rmtree(scratch, ignore_errors=True)  # a killed run's
        scratch.mkdir()
        try:
            yield scratch
            move_files(scratch, folder)
        finally:
            shutil.rmtree(scratch)


def move_files(source: Path, target: Path) -> list[str]:
    """Move a tree's files under `target`, and return their relative names."""
    names = [path.relative_to(source) for path in source.rglob("*") if path.is_file()]
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source / name, target / name)
    return [name.as_posix() for name in names]


def unused_folder(name: str) -> Path:
    """`name`, or `name-2`, `name-3`... when that is taken."""
    folder, number = Path(name), 1
    while folder.exists():
        number += 1
        folder = Path(f"{name}-{number}")
    return folder
