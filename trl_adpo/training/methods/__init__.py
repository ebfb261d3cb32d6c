"""One file a method. `AdPOConfig.method` names an entry of `METHODS`, to which a program may add its own."""

from .adpo import AdPO
from .fare import Fare
from .method import Method
from .tecoa import Tecoa

METHODS: dict[str, type[Method]] = {"adpo": AdPO, "fare": Fare, "tecoa": Tecoa}

__all__ = ["METHODS", "Method"]
