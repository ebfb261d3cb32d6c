"""The flags with which every command is told how to read its data."""

from dataclasses import dataclass

from ..options import option


@dataclass(kw_only=True)
class DataArguments:
    columns: list[str] = option("Roles for unrecognised columns, such as question=asked ignore=notes.", [])
    class_names: str | None = option("A file of names for labels that are ids, or for class folders.", None)
    annotations: str | None = option("The answers to a VQA questions file, if they are not beside it.", None)
    dataset_config: str | None = option("A Hub dataset's configuration.", None)
