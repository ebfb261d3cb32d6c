from collections.abc import Sequence

from ..evaluation import AttackConfig, attack_folder
from ..evaluation.results.store import process_state
from .parsing import parse

KINDS = [AttackConfig]
ALIASES = {"model_name_or_path": "model"}


def run(arguments: Sequence[str]) -> None:
    (config,) = parse("attack", KINDS, arguments)
    done, state = attack_folder(config), process_state()
    state.print(
        f"{done['attack']}: wrote {done['photos']} pictures to {config.output_dir}, and skipped {done['skipped']}."
    )
    if "hits" in done:
        state.print(f"The model wrote the target on {done['hits']} of them, a hit rate of {done['hit_rate']:.1f}%.")
    state.destroy_process_group()
    if done["faulty"]:
        raise SystemExit(f"The attack met a zero or NaN gradient on {done['faulty']} pictures, marked in photos.jsonl.")
