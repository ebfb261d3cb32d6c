"""From a command's words and its `--config` file to its settings."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path

import yaml
from trl import TrlParser

from ..files import expanded, read_text


def make_parser(command: str, kinds: Sequence[type]) -> TrlParser:
    parser = TrlParser(kinds, prog=f"trl-adpo {command}", allow_abbrev=False, usage="%(prog)s [flags]; see --help")
    for action in parser._actions:
        # A flag whose default is None, such as --bf16, would otherwise demand a value.
        if getattr(action.type, "__name__", None) == "string_to_bool":
            action.nargs, action.const = "?", True
    return parser


def parse(command: str, kinds: Sequence[type], arguments: Sequence[str], **defaults: object) -> tuple:
    """Flags override a `--config` YAML file, which overrides `defaults`."""
    parser = make_parser(command, kinds)
    parser.set_defaults_with_config(**defaults)
    return parser.parse_args_and_config(with_checked_config(kinds, arguments))


def with_full_names(aliases: Mapping[str, str], arguments: Sequence[str]) -> list[str]:
    flags = {f"--{alias}": f"--{name}" for alias, name in aliases.items()}
    return [flags.get(flag, flag) + mark + value for flag, mark, value in (word.partition("=") for word in arguments)]


def given_names(kinds: Sequence[type], arguments: Sequence[str]) -> set[str]:
    """The settings that the user named, by a flag or in the `--config` file, whatever their values."""
    arguments = with_checked_config(kinds, arguments)
    flags = (word[2:].partition("=")[0].replace("-", "_") for word in arguments if word.startswith("--"))
    names = {flag.removeprefix("no_") for flag in flags}
    settings = (
        yaml.safe_load(read_text(Path(arguments[arguments.index("--config") + 1]))) if "--config" in arguments else {}
    )
    return (
        names | {name for name, value in settings.items() if value is not None} if isinstance(settings, dict) else names
    )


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
