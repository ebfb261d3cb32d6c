"""One module a command, each with `run(arguments)`. They are imported on use, because importing torch is slow."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from trl import TrlParser

from ..files import expanded, read_text


def parse(command: str, kinds: Sequence[type], arguments: Sequence[str], **defaults: Any) -> tuple[Any, ...]:
    """Flags override a `--config` YAML file, which overrides `defaults`."""
    arguments = with_checked_config(kinds, arguments)
    parser = TrlParser(
        kinds, prog=f"trl-adpo {command}", allow_abbrev=False, epilog="--config FILE.yaml sets flags too."
    )
    for action in parser._actions:
        # A flag whose default is None, such as --bf16, would otherwise demand a value.
        if getattr(action.type, "__name__", None) == "string_to_bool":
            action.nargs, action.const = "?", True
    parser.set_defaults_with_config(**defaults)
    return parser.parse_args_and_config(arguments)


def with_checked_config(kinds: Sequence[type], arguments: Sequence[str]) -> list[str]:
    """Refuse a `--config` file that YAML cannot read, or would read as something that was not meant."""
    arguments = list(arguments)
    if "--config" not in arguments:
        return arguments
    if (at := arguments.index("--config") + 1) == len(arguments):
        raise ValueError("--config needs the name of a YAML file.")
    path = arguments[at] = expanded(arguments[at])
    advice = "Put a value that holds a colon, a brace or a backslash in single quotes."
    try:
        yaml.safe_load(text := read_text(Path(path)))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise ValueError(f"{path}{place}: not valid YAML ({getattr(error, 'problem', error)}). {advice}") from error
    types = {field.name: str(field.type) for kind in kinds for field in fields(kind)}
    root, seen = yaml.compose(text, yaml.SafeLoader), set()
    for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
        place = f"{path}, line {key.start_mark.line + 1}"
        if key.value in seen:
            raise ValueError(f"{place}: `{key.value}` is set twice.")
        seen.add(key.value)
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        takes_a_mapping = key.value == "columns" or "dict" in types.get(key.value, "dict")
        if not takes_a_mapping and any(isinstance(item, yaml.MappingNode) for item in items):
            raise ValueError(f"{place}: YAML reads the value of `{key.value}` as a mapping. {advice}")
    return arguments
