"""`load_images`: any source as a `datasets` object that decodes on access."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import datasets
import numpy as np
from datasets import Dataset, IterableDataset

from .columns import PLACE
from .decoder import Decoder, describe_place
from .source import AnyDataset, DataOptions, Source, has_own_transform, open_source

Batch = dict[str, list]


def load_images(
    source: str | os.PathLike[str] | AnyDataset,
    split: str | None = None,
    *,
    name: str | None = None,
    streaming: bool | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    class_names: str | os.PathLike[str] | None = None,
    image_dir: str | os.PathLike[str] | None = None,
    annotations: str | os.PathLike[str] | None = None,
) -> AnyDataset:
    """Open a folder, a data file, a Hub dataset or a `datasets` object, without decoding any image.

    Rows give `image` as upright 8-bit RGB. An unreadable one is named in a warning and given as `None`, which the
    trainer counts and skips.

    Args:
        source: Anything that docs/data.md lists.
        split: Which split to read, where there are several. By default `train`.
        name: A Hub dataset's configuration.
        streaming: By default a Hub dataset is streamed, and local data is indexed.
        columns: Each role with the column that plays it, for names that are not recognised. `ignore` lists columns
            to leave out.
        class_names: A file of names for labels that are ids. It also makes a folder's subfolders its classes.
        image_dir: The folder that image names start from. By default the data file's own.
        annotations: The answers to a VQA questions file, if they are not beside it.

    Example:
        >>> load_images("pairs.csv", columns={"question": "asked", "ignore": ["notes"]})
    """
    paths = {"class_names": class_names, "image_dir": image_dir, "annotations": annotations}
    given = {key: os.fspath(path) for key, path in paths.items() if path}
    options = DataOptions(split=split, config_name=name, streaming=streaming, columns=columns, **given)  # type: ignore[arg-type]
    return decoded(open_source(source, options), bool(streaming))


def for_loader(source: Source) -> AnyDataset:
    """Rows for the trainer's workers, which decode them. File names are made whole, and labels become their names."""
    dataset, names = source.dataset, source.label_names
    if has_own_transform(dataset):
        return dataset
    named = partial(_named, source.layout.roles["label"][0], names) if names else dict
    if isinstance(dataset, IterableDataset):
        if not names:
            return dataset
        features = datasets.Features(dataset.features | {source.layout.roles["label"][0]: datasets.Value("string")})
        return dataset.map(named, batched=True, batch_size=1, features=features)
    return dataset.with_transform(partial(_in_turn, named, _decoder(source, decodes=False)))


def _named(column: str, names: list[str], batch: Batch) -> Batch:
    return {**batch, column: [None if label in (None, -1) else names[label] for label in batch[column]]}


def _in_turn(first: Callable[[Batch], Batch], second: Callable[[Batch], Batch], batch: Batch) -> Batch:
    return second(first(batch))


def decoded(source: Source, streaming: bool = False, decodes: bool = True) -> AnyDataset:
    """Each row also gets its place in the source, so that it can be named after any shuffle."""
    dataset, decoder = source.dataset, _decoder(source, decodes)
    if has_own_transform(dataset):
        return dataset
    if isinstance(dataset, Dataset):
        if PLACE not in dataset.column_names:
            dataset = dataset.add_column(PLACE, np.arange(1, len(dataset) + 1))
        if not streaming:
            return dataset.with_transform(decoder)
        dataset = dataset.to_iterable_dataset()

    def decode(batch: Batch, indices: list[int]) -> Batch:
        return {PLACE: [describe_place(source.name, index + 1) for index in indices]} | decoder(batch)

    return dataset.map(decode, with_indices=True, batched=True, batch_size=1, features=_features(dataset, decoder))


def _decoder(source: Source, decodes: bool) -> Decoder:
    roles = source.layout.roles
    return Decoder(
        source.root,
        source.name,
        source.split,
        source.renamed,
        roles["image"],
        roles.get("adversarial_image", ()),
        decodes,
    )


def _features(stream: IterableDataset, decoder: Decoder) -> datasets.Features | None:
    """`map` forgets a stream's column types, class names included, unless it is told them."""
    if not stream.features:
        return None
    features = stream.features.copy()
    for column in (*decoder.image_columns, *decoder.attacked_columns):
        is_list = hasattr(features[column], "feature")
        image = datasets.Image(decode=decoder.decodes)
        features[column] = datasets.List(image) if is_list else image
    features[PLACE] = datasets.Value("string")
    return features
