"""Pushes to the Hub. Each is one commit, after which no loader finds older weights than it brought."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi

from ..shipping.artefact import ADAPTER_FOLDER, FINGERPRINT, FOLDER, RECORD, WEIGHTS
from ..shipping.card import Artefact

logger = logging.getLogger(__name__)

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_PART_FILES = (RECORD, WEIGHTS, FINGERPRINT, *_ADAPTER_FILES)
# What transformers, vLLM, llama.cpp and ONNX runtimes take for a whole model's weights.
_MODEL_WEIGHTS = (
    *("model*.safetensors", "consolidated*", "pytorch_model*.bin", "tf_model*.h5", "flax_model*.msgpack"),
    *("model*.index.json", "*_model.*.index.json", "*.gguf", "onnx/*.onnx*"),
)


@dataclass(frozen=True)
class Repository:
    name: str
    token: str | None
    revision: str | None

    def files(self) -> list[str]:
        """What the revision holds. A new one is made first."""
        hub = HfApi(token=self.token)
        if self.revision and not self.revision.startswith("refs/pr/"):
            hub.create_branch(self.name, branch=self.revision, exist_ok=True)
        return hub.list_repo_files(self.name, revision=self.revision)


class Uploader:
    """Only files that a save has just written are uploaded, and only stale weights are deleted."""

    def __init__(self) -> None:
        self._upload: Future[CommitInfo] | None = None

    def wait(self) -> None:
        """A failed upload of a checkpoint must not end the run."""
        if self._upload is not None and (error := self._upload.exception()):
            logger.warning("An upload to the Hub failed: %s", error)
        self._upload = None

    def push_saved(
        self,
        repository: Repository,
        folder: Path,
        names: list[str],
        artefact: Artefact,
        card: Callable[[Artefact], str],
        message: str,
    ) -> Future[CommitInfo]:
        """Upload `artefact` from a saved model's `names`. Whatever else the repository serves is renewed with it."""
        held = repository.files()
        if artefact != "model" and any(map(_is_model_weights, held)):
            logger.warning("%s holds a whole model, so that is replaced too.", repository.name)
            artefact = "model"
        files: dict[str, Path | bytes] = {name: folder / name for name in names}
        if artefact != "model":
            parts = {
                artefact,
                *([FOLDER] if WEIGHTS in held else []),
                *([ADAPTER_FOLDER] if _has_adapter(held) else []),
            }
            paths = map(PurePosixPath, names)
            files = {path.name: folder / path for path in paths if str(path.parent) in parts}
        stale = [name for name in held if _is_model_weights(name) or _is_part(name)]
        if artefact == "model" and (others := [name for name in held if _matches(name, "*.safetensors")]):
            for name in sorted(set(others) - set(stale)):
                logger.warning("%s also holds %s, which vLLM would load as weights.", repository.name, name)
        return self._commit(repository, files | {"README.md": card(artefact).encode()}, stale, message)

    def push_checkpoint(self, repository: Repository, checkpoint: Path, strategy: str, message: str) -> None:
        """Upload its weights, or all of it if `hub_strategy` says so."""
        names = [path.relative_to(checkpoint).as_posix() for path in checkpoint.rglob("*") if path.is_file()]
        held = repository.files()
        if place := {"checkpoint": "last-checkpoint", "all_checkpoints": checkpoint.name}.get(strategy):
            stale = [name for name in held if name.startswith(f"{place}/")]
        else:
            place, stale = ADAPTER_FOLDER if _has_adapter(names) else FOLDER, list(filter(_is_part, held))
            names = [name for name in names if name in _PART_FILES]
        self._commit(repository, {f"{place}/{name}": checkpoint / name for name in names}, stale, message)

    def _commit(
        self, repository: Repository, files: Mapping[str, Path | bytes], stale: list[str], message: str
    ) -> Future[CommitInfo]:
        self._upload = HfApi(token=repository.token).create_commit(
            repository.name,
            [
                *(CommitOperationDelete(name) for name in stale if name not in files),
                *(CommitOperationAdd(name, content) for name, content in files.items()),
            ],
            commit_message=message,
            revision=repository.revision,
            run_as_future=True,
        )
        return self._upload


def _matches(name: str, pattern: str) -> bool:
    return name.count("/") == pattern.count("/") and PurePosixPath(name).match(pattern)


def _is_model_weights(name: str) -> bool:
    return any(_matches(name, pattern) for pattern in _MODEL_WEIGHTS)


def _is_part(name: str) -> bool:
    place, _, file = name.rpartition("/")
    return place in ("", FOLDER, ADAPTER_FOLDER) and file in _PART_FILES


def _has_adapter(names: list[str]) -> bool:
    return _ADAPTER_FILES[0] in names
