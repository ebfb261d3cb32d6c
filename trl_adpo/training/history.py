"""What has happened to the weights in training. It is saved and loaded with them."""

import uuid
from dataclasses import asdict, dataclass, field

from ..files import Json
from ..shipping.artefact import HardenedTower
from .divergence import Divergence
from .guard import AttackGuard


@dataclass
class History:
    """`id` tells this run's files from another's. `steps` are those that the weights in hand have been through."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    steps: int = 0
    guard: AttackGuard = field(default_factory=AttackGuard)
    divergence: Divergence = field(default_factory=Divergence)
    floor: Json = field(default_factory=dict)  # what the clean floor did to the weights in hand

    @classmethod
    def of(cls, record: HardenedTower, run_id: str) -> "History":
        guard, divergence = (record.run.get(name, {}) for name in ("guard", "divergence"))
        return cls(run_id, record.settings["steps"], AttackGuard(**guard), Divergence(**divergence))

    def recorded(self) -> Json:
        return {"id": self.id, "guard": asdict(self.guard), "divergence": asdict(self.divergence), **self.floor}
