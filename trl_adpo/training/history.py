"""What has happened to the weights in training. It is saved and loaded with them."""

import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..files import Json
from ..shipping.artefact import FOLDER, RECORD, HardenedTower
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
    def starting_from(cls, model: str) -> "History":
        """A hardened model may defeat a short attack from the first step, so its share would never be seen to fall."""
        tower = Path(model, FOLDER)
        run = HardenedTower.load_record(tower).run if model and (tower / RECORD).is_file() else {}
        return cls(guard=AttackGuard(best_share=run.get("guard", {}).get("best_share", 0.0)))

    @classmethod
    def of(cls, record: HardenedTower, run_id: str) -> "History":
        guard, divergence = (record.run.get(name, {}) for name in ("guard", "divergence"))
        return cls(run_id, record.settings["steps"], AttackGuard(**guard), Divergence(**divergence))

    def recorded(self) -> Json:
        return {"id": self.id, "guard": asdict(self.guard), "divergence": asdict(self.divergence), **self.floor}
