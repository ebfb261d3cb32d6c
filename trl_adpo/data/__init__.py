"""Any source of photos as rows with one set of names. It is the only reader, for training, attacks and evaluation."""

from .arguments import DataArguments
from .columns import PLACE, Layout, find_layout
from .folders import list_images, locate
from .loading import load_images
from .parsing import DataRow, fill_prompt, parse_row, require_mostly_usable, spread
from .source import DataOptions, Source, open_source, undecoded

__all__ = [
    "PLACE",
    "DataArguments",
    "DataOptions",
    "DataRow",
    "Layout",
    "Source",
    "fill_prompt",
    "find_layout",
    "list_images",
    "load_images",
    "locate",
    "open_source",
    "parse_row",
    "require_mostly_usable",
    "spread",
    "undecoded",
]
