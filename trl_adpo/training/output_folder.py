"""A folder that a run writes to: held by one run at a time, and never at the cost of a file that is not the run's."""

import filecmp
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..files import FolderLock, atomic_file, move_files, unused_folder, writing
from ..shipping.artefact import FOLDER, RECORD, HardenedTower
from ..shipping.card import is_unedited_card

logger = logging.getLogger(__name__)

_STAGING = ".saving"
_MODEL_FILES = ("config.json", "adapter_config.json", "*.safetensors", "pytorch_model*.bin")
_CARD_NAMES = ("README.md", "MODEL_CARD.md")


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = FolderLock(path / ".lock", path)

    def runs(self) -> set[str | None]:
        """The ids of the runs whose checkpoints or model it holds. `None` stands for one that has no record."""
        records = [self.path / FOLDER / RECORD, self.path / RECORD]
        has_model = any(any(self.path.glob(name)) for name in _MODEL_FILES)
        records = [record for record in records if record.is_file()] or records[: int(has_model)]
        records += [each / RECORD for each in self.path.glob("checkpoint-*") if any(each.glob("*"))]
        return {HardenedTower.load_record(record.parent).run_id if record.is_file() else None for record in records}

    def require_own(self, run_id: str) -> None:
        if self.path.is_file():
            raise FileExistsError(f"{self.path} is a file. Name a folder.")
        if self.runs() - {run_id}:
            raise FileExistsError(
                f"{self.path} holds an earlier run's checkpoints or model. Choose another folder, or continue that run "
                "with `resume_from_checkpoint=True`."
            )

    def clear_staging(self) -> None:
        """Remove what a killed run left half-written. Hold the lock."""
        for each in self.path.glob(f"{_STAGING}*"):
            shutil.rmtree(each)

    @contextmanager
    def staging(self, is_owner: bool = True) -> Iterator[Path]:
        """A scratch folder on the same disk, which its owner removes afterwards."""
        try:
            with writing(self.path):
                (self.path / _STAGING).mkdir(parents=True, exist_ok=True)
                yield self.path / _STAGING
        finally:
            if is_owner:
                shutil.rmtree(self.path / _STAGING, ignore_errors=True)

    def take(self, staged: Path) -> list[str]:
        """Move a saved model in, and return its files' names. On a first save, a file in the way is the user's."""
        if not (self.path / FOLDER / RECORD).is_file():
            for name in (path.relative_to(staged) for path in staged.rglob("*") if path.is_file()):
                if (old := self.path / name).is_file() and not filecmp.cmp(old, staged / name, shallow=False):
                    kept = old.rename(unused_folder(f"{old}.kept"))
                    logger.warning("The model has a file named %s, so yours is now %s.", name, kept)
        # The record goes first, so that the folder is known as this run's even if the rest is cut short.
        first = [f"{FOLDER}/{name}" for name in move_files(staged / FOLDER, self.path / FOLDER)]
        return first + move_files(staged, self.path)


def write_card(folder: Path, text: str) -> None:
    """As README.md, unless the user wrote or edited that."""
    places = (folder / name for name in _CARD_NAMES)
    path = next((each for each in places if not each.exists() or is_unedited_card(each)), None)
    path = path or unused_folder(str(folder / _CARD_NAMES[-1]))
    if path.name != _CARD_NAMES[0]:
        logger.warning("%s is left as it is. The model's card is %s.", folder / _CARD_NAMES[0], path)
    with writing(folder), atomic_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
