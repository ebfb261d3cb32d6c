from collections.abc import Sequence

from ..evaluation import AttackConfig, attack_folder
from ..evaluation.runs import process_state
from . import parse


def run(arguments: Sequence[str]) -> None:
    (config,) = parse("attack", [AttackConfig], arguments)
    done, state = attack_folder(config), process_state()
    state.print(
        f"{done['attack']}: wrote {done['photos']} pictures to {config.output_dir}, and skipped {done['skipped']}."
    )
    state.destroy_process_group()
    if done["faulty"]:
        raise SystemExit(f"The attack met a zero or NaN gradient on {done['faulty']} pictures, marked in photos.jsonl.")
