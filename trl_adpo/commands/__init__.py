"""One module a command, each with `run(arguments)`. They are imported on use, because importing torch is slow."""

from collections.abc import Sequence
from typing import Any

from trl import TrlParser


def parse(command: str, kinds: Sequence[type], arguments: Sequence[str], **defaults: Any) -> tuple[Any, ...]:
    """Flags override a `--config` YAML file, which overrides `defaults`."""
    if arguments[-1:] == ["--config"]:
        raise ValueError("--config needs the name of a YAML file.")
    parser = TrlParser(
        kinds, prog=f"trl-adpo {command}", allow_abbrev=False, epilog="--config FILE.yaml sets flags too."
    )
    for action in parser._actions:
        # A flag whose default is None, such as --bf16, would otherwise demand a value.
        if getattr(action.type, "__name__", None) == "string_to_bool":
            action.nargs, action.const = "?", True
    parser.set_defaults_with_config(**defaults)
    return parser.parse_args_and_config(arguments)
