"""Work that one process of several does for all."""

from collections.abc import Callable

from accelerate import PartialState
from accelerate.utils import broadcast_object_list


def on_first_rank[Result](state: PartialState, work: Callable[[], Result]) -> Result:
    """Do `work` on the first rank, and give every rank its result or its refusal. Every rank must call this."""
    outcome: list[Result | Exception | None] = [None]
    if state.is_main_process:
        try:
            outcome[0] = work()
        except (ValueError, OSError) as error:
            outcome[0] = error
    if state.num_processes > 1:
        broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]  # type: ignore[return-value]
