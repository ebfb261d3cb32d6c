"""`trl-adpo` and `python -m trl_adpo`."""

import argparse
import atexit
import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.resources import files
from types import ModuleType

from . import __version__
from .errors import TrainingFailedError
from .terminal import printable

COMMANDS = {
    "demo": "harden a pocket model and attack it, in a few minutes on a CPU",
    "train": "harden a model's vision tower with AdPO",
    "attack": "write attacked copies of photos",
    "evaluate": "score models on clean and attacked photos, and write a report",
    "transplant": "put a hardened tower into another model",
    "export": "write a hardened tower for CLIPVisionModel, SiglipVisionModel or open_clip",
}


def _imported(name: str) -> ModuleType:
    """Torch and transformers make a million objects that live for good. Sweeping them is a fifth of a short command."""
    if "torch" in sys.modules:
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton reports each of its frozen objects as a leak


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="trl-adpo", description="Harden, attack and ship vision towers.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    wants_all = command == "train" and "--help_all" in arguments
    if wants_all or {"-h", "--help"} & set(arguments):
        print(files(__package__).joinpath(f"commands/help/{command}.txt").read_text(encoding="utf-8"), end="")
        if wants_all:
            print(import_module(".commands.help_pages", __package__).other_flags(command))
        parser.exit()
    try:
        module = _imported(f"{__package__}.commands.{command}")
        module.run(import_module(".commands.parsing", __package__).with_full_names(module.ALIASES, arguments[1:]))
    except (ValueError, OSError) as error:
        if os.environ.get("TRL_ADPO_TRACEBACK"):
            raise
        parser.exit(2, f"trl-adpo {command}: error: {printable(str(error))}\n")
    except TrainingFailedError as error:
        parser.exit(1, f"trl-adpo {command}: {printable(str(error))}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Interrupted.\n")
