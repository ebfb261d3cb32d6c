"""Writes each command's `--help` page from its settings: `python -m trl_adpo.commands.help_pages`.

The pages are stored, because the settings cannot be imported without torch, which takes seconds.
"""

import argparse
import inspect
import textwrap
from collections.abc import Collection, Iterator
from dataclasses import MISSING, Field, fields
from importlib import import_module
from pathlib import Path

from ..attacks.budget import levels
from ..cli import COMMANDS
from .parsing import make_parser

_WIDTH, _INDENT = 110, 32
_CONFIG = "config", "A YAML file of these settings. A flag wins over it."


def page(command: str) -> str:
    """A command lists the flags of other libraries that it shows in `COMMON`, and those that it hides in `HIDDEN`."""
    module = import_module(f".{command}", __package__)
    own = {setting.name: _described(setting) for kind in module.KINDS for setting in _own_fields(kind)}
    flags = getattr(module, "COMMON", {}) | {
        name: text for name, text in own.items() if name not in getattr(module, "HIDDEN", ())
    }
    for alias, name in module.ALIASES.items():
        flags = {f"{each}, --{alias}" if each == name else each: text for each, text in flags.items()}
    more = [("help_all", "Also list the flags of TRL and Trainer.")] if hasattr(module, "COMMON") else []
    lines = [_entry(*flag) for flag in (*flags.items(), _CONFIG, *more)]
    summary = COMMANDS[command]
    return "\n".join([f"usage: trl-adpo {command} [flags]\n", f"{summary[0].upper()}{summary[1:]}.\n", *lines, ""])


def other_flags(command: str) -> str:
    """Those that the page leaves out, but for the ones that would be refused."""
    module = import_module(f".{command}", __package__)
    shown: Collection[str] = {*module.COMMON, *module.HIDDEN} | {
        setting.name for kind in module.KINDS for setting in _own_fields(kind)
    }
    actions: list[argparse.Action] = make_parser(command, module.KINDS)._actions[1:]
    others = {each.dest: (each.help or "").replace("%%", "%") for each in reversed(actions) if each.dest not in shown}
    return "\n".join(["\nThe flags of TRL and Trainer:\n", *(_entry(*flag) for flag in sorted(others.items()))])


def _own_fields(kind: type) -> Iterator[Field]:
    """The most particular class's first, and before those the ones that are required."""
    settings = {setting.name: setting for setting in fields(kind)}
    owners = [each for each in kind.__mro__ if each.__module__.startswith("trl_adpo.")]
    names = dict.fromkeys(name for each in owners for name in inspect.get_annotations(each))
    ordered = sorted(names, key=lambda name: _default(settings[name]) is not MISSING)
    return (settings[name] for name in ordered)


def _default(setting: Field) -> object:
    return setting.default if setting.default_factory is MISSING else setting.default_factory()


def _described(setting: Field) -> str:
    text, default = setting.metadata["help"], _default(setting)
    if choices := setting.metadata.get("choices"):
        text += f" One of {', '.join(choices)}."
    if default is MISSING:
        return f"{text} Required."
    if default is None or default is False or default == []:
        return text
    if "PixelFraction" in str(setting.type) and isinstance(default, float):
        default = f"{levels(default)}/255"
    return f"{text} Default: {' '.join(default) if isinstance(default, list) else default}"


def _entry(name: str, text: str) -> str:
    flag, indent = f"  --{name}", " " * _INDENT
    body = textwrap.fill(text, _WIDTH, initial_indent=indent, subsequent_indent=indent)
    return flag + (body[len(flag) :] if len(flag) < _INDENT - 1 else f"\n{body}")


if __name__ == "__main__":
    for name in COMMANDS:
        Path(__file__).with_name("help").joinpath(f"{name}.txt").write_text(page(name), encoding="utf-8")
