"""A container with its columns understood."""

import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset, IterableDataset

from ..files import Json
from ..terminal import printable
from .arguments import DataArguments
from .class_names import name_classes
from .columns import (
    FOLDER,
    NESTED,
    PLACE,
    SPLIT,
    Layout,
    find_layout,
    parse_mapping,
    renaming,
    require_a_question,
    role_of,
)
from .containers import Container, Naming
from .decoder import Decoder
from .splits import TRAINING, choose_split

logger = logging.getLogger(__name__)

type AnyDataset = Dataset | IterableDataset
_LOOKED_AT = 20
_BATCH = 256


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How to read a source. `load_images` describes the fields that users set."""

    split: str | None = None
    config_name: str | None = None
    streaming: bool | None = None
    columns: Mapping[str, str | Sequence[str]] | Sequence[str] | None = None
    class_names: str | None = None
    image_dir: str | None = None
    annotations: str | None = None
    preferred_splits: Sequence[str] = TRAINING
    needs_answers: bool = False
    folders_are_classes: bool = False
    is_one_of_several: bool = False  # then `columns` and `class_names` may be meant for another source

    @classmethod
    def of(cls, arguments: DataArguments, **others: Any) -> "DataOptions":
        shared = {name: getattr(arguments, name) for name in ("columns", "class_names", "annotations")}
        return cls(config_name=arguments.dataset_config, **shared, **others)


@dataclass(frozen=True)
class Source:
    """Rows whose images are not decoded, with the role of each column."""

    dataset: AnyDataset
    layout: Layout
    root: Path
    name: str
    split: str | None
    naming: Naming
    renamed: Mapping[str, str]  # each column that has a new name, with the one that it had

    @property
    def label_names(self) -> list[str] | None:
        (column,) = self.layout.roles.get("label", [None])
        return getattr((self.dataset.features or {}).get(column), "names", None)

    @property
    def stored_columns(self) -> set[str]:
        """The columns under the names that the user knows them by."""
        names = (*self.layout.others, *(name for names in self.layout.roles.values() for name in names))
        return {self.renamed.get(name, name) for name in names}

    def rows(self, roles: Collection[str], indices: Sequence[int] | None = None) -> Iterator[Json]:
        """These rows of an indexed dataset, or all, with at least the columns of these roles."""
        dataset = self.dataset if indices is None else self.dataset.select(indices, keep_in_memory=True)
        if has_own_transform(dataset):
            yield from dataset
            return
        wanted = {name for role in roles for name in self.layout.roles.get(role, [role])}
        for batch in dataset.select_columns([name for name in dataset.column_names if name in wanted]).iter(_BATCH):
            if len(batch) == 1:  # far quicker, and what a pass over a whole long file mostly asks for
                yield from ({name: value} for name, values in batch.items() for value in values)
            else:
                yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))

    def announce(self, used: Collection[str], purpose: str) -> None:
        """Say in one line what a run takes from the data."""
        if os.environ.get("RANK", "0") == "0":
            split = f" (split {self.split})" if self.split else ""
            logger.warning("%s%s, %s: %s.", self.name, split, purpose, self.layout.describe(used, self.renamed))


def has_own_transform(dataset: AnyDataset) -> bool:
    return isinstance(dataset, Dataset) and dataset.format["type"] == "custom"


def undecoded(dataset: AnyDataset) -> AnyDataset:
    """Stop `datasets` from decoding images itself: one truncated file or bad EXIF tag would end the run."""
    if not isinstance(dataset, Dataset | IterableDataset) or has_own_transform(dataset):
        return dataset  # a transform expects what it was written for
    for column in _typed_images(dataset):
        kind = dataset.features[column]
        if (kind.feature if hasattr(kind, "feature") else kind).decode:
            if isinstance(dataset, IterableDataset):
                return dataset.decode(False)
            dataset = dataset.with_format(None)  # a copy; a cast would rewrite a list column on disk
            getattr(dataset.info.features[column], "feature", dataset.info.features[column]).decode = False
    return dataset


def open_source(source: str | os.PathLike[str] | AnyDataset, options: DataOptions, name: str = "the dataset") -> Source:
    """Open a path, a Hub name or a dataset, and refuse it if its columns would be misread. No image is decoded."""
    pairs, earlier = parse_mapping(options.columns), {}
    root = Path(options.image_dir).expanduser().absolute() if options.image_dir else None
    if isinstance(source, Dataset | IterableDataset):
        naming: Naming = "as written"
        dataset, split = source, None
        if isinstance(decoder := has_own_transform(source) and source.format["format_kwargs"]["transform"], Decoder):
            dataset, root, name, split = source.with_format(None), root or decoder.root, decoder.name, decoder.split
            earlier = dict(decoder.renamed)
        elif isinstance(source, Dataset) and not decoder:
            dataset = source.with_format(None)
    else:
        container = Container(
            os.fspath(source),
            root,
            options.split,
            options.preferred_splits,
            options.config_name,
            options.streaming,
            options.annotations,
            options.needs_answers,
            dict(pairs).get("image"),
        )
        dataset, root = container.open()
        if options.annotations and not (options.is_one_of_several or container.source.lower().endswith(".json")):
            raise ValueError(f"`annotations` applies to a VQA questions file, and {container.source} is not one.")
        name, split, naming = printable(container.source), container.chosen_split, container.naming
    dataset = _unnested(undecoded(dataset))
    if options.split and not split:
        dataset, split = _of_split(dataset, options.split, name)

    try:
        rows = list(islice(dataset, _LOOKED_AT))
        if not rows:
            raise ValueError("No images were found: it is empty.")
        names = list(rows[0])
        if not options.is_one_of_several and (absent := [column for _, column in pairs if column not in names]):
            raise ValueError(f"`columns` names `{absent[0]}`, but the columns are {[n for n in names if n != PLACE]}.")
        has_labels = "label" in {*map(role_of, names), *(role for role, column in pairs if column in names)}
        if FOLDER in names and not has_labels and (options.folders_are_classes or options.class_names):
            pairs = [*pairs, ("label", FOLDER)]
        if renamed := renaming(names, pairs, _typed_images(dataset), rows):
            dataset = _renamed(dataset, renamed)
            earlier |= {new: old for old, new in renamed.items()}
            rows = [{renamed.get(key, key): value for key, value in row.items()} for row in rows]
        layout = find_layout(tuple(rows[0]))
        require_a_question(layout, rows)
        if options.class_names and ("label" in layout or not options.is_one_of_several):
            dataset = _with_class_names(dataset, layout, options.class_names)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
    return Source(dataset, layout, root or Path.cwd(), name, split, naming, earlier)


def _typed_images(dataset: AnyDataset) -> list[str]:
    kinds = (dataset.features or {}).items()
    return [column for column, kind in kinds if isinstance(getattr(kind, "feature", kind), datasets.Image)]


def _renamed(dataset: AnyDataset, renamed: dict[str, str]) -> AnyDataset:
    if not has_own_transform(dataset):
        # In two steps, since a new name may be another column's old one.
        passing = {old: f"__{number}__" for number, old in enumerate(renamed)}
        return dataset.rename_columns(passing).rename_columns({passing[old]: new for old, new in renamed.items()})
    transform = dataset.format["format_kwargs"]["transform"]
    return dataset.with_transform(
        lambda batch: {renamed.get(key, key): value for key, value in transform(batch).items()}
    )


def _unnested(dataset: AnyDataset) -> AnyDataset:
    """WebDataset's `json` as columns of their own. Its keys give way to the sample's other files."""
    inner = (dataset.features or {}).get(NESTED)
    if not isinstance(inner, dict) or has_own_transform(dataset):
        return dataset
    outer = {role_of(name) or name for name in dataset.features}
    kinds = {key: kind for key, kind in inner.items() if (role_of(key) or key) not in outer}
    if isinstance(dataset, IterableDataset):
        features = datasets.Features({name: kind for name, kind in dataset.features.items() if name != NESTED} | kinds)
        return dataset.map(
            lambda row: {key: (row[NESTED] or {}).get(key) for key in kinds}, remove_columns=NESTED, features=features
        )
    values = list(dataset[NESTED])
    columns = datasets.Dataset.from_dict(
        {key: [(each or {}).get(key) for each in values] for key in kinds}, datasets.Features(kinds)
    )
    return datasets.concatenate_datasets([dataset.remove_columns(NESTED), columns], axis=1) if kinds else dataset


def _of_split(dataset: AnyDataset, split: str, name: str) -> tuple[AnyDataset, str | None]:
    """Data without splits of its own may have a column for them."""
    if SPLIT not in (dataset.column_names or ()):
        if split not in TRAINING:
            logger.warning("%s has no splits, so all of it is read as `%s`.", name, split)
        return dataset, None
    if isinstance(dataset, Dataset):
        choose_split(dataset.unique(SPLIT), split, (), name)
    return dataset.filter(split.__eq__, input_columns=SPLIT), split


def _with_class_names(dataset: AnyDataset, layout: Layout, file: str) -> Dataset:
    if "label" not in layout:
        raise ValueError(
            "`class_names` needs a `label` column or class folders, and the data has neither. "
            "To give a CLIP or SigLIP names to choose among, use `texts`."
        )
    if isinstance(dataset, IterableDataset) or has_own_transform(dataset):
        raise ValueError("`class_names` needs plain indexed data. Use `streaming=False`, and no transform.")
    (column,) = layout.roles["label"]
    ids = getattr(dataset.features[column], "names", None)
    labels: list = [None if label in (None, -1) else ids[label] if ids else label for label in dataset[column][:]]
    names = name_classes(set(ids or labels) - {None}, file)
    return dataset.remove_columns(column).add_column(column, [names.get(label) for label in labels])
