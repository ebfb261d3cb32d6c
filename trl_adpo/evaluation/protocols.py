"""Our white-box protocols, as lists of runs. Each sample's worst result over them counts."""

from functools import partial

from ..attacks.answers import CrossEntropy
from .examiner import Examiner
from .tasks import AnswerObjective
from .trials import Protocol, Stage, Trial


def ranked(rank: int, examiner: Examiner, trial: Trial) -> AnswerObjective | None:
    """The task's objective against the right answer (0), or towards its likeliest wrong one (1), and so on."""
    return trial.objectives[rank] if rank < len(trial.objectives) else None


def own_answer(examiner: Examiner, trial: Trial) -> AnswerObjective:
    """It reaches what no single token decides, such as a model's thoughts or an answer that ends early."""
    return lambda answer: CrossEntropy(trial.clean.answer.ids)


def _if_square_leads(examiner: Examiner, trial: Trial) -> AnswerObjective | None:
    """Random search gets further than a hundred gradient steps only where the gradients mislead."""
    leads = "square" in trial.reached and trial.reached["square"] > trial.reached["untargeted, long"]
    return trial.objectives[0] if leads else None


_UNTARGETED = partial(ranked, 0)

QUICK = Protocol(
    (
        Stage("untargeted", _UNTARGETED, 20),
        *(Stage(f"targeted {rank}", partial(ranked, rank), 10) for rank in (1, 2)),
        Stage("whole answer", own_answer, 10),
    ),
    "APGD for 20 steps against the tokens that carry the score, 10 towards each of two wrong answers, and 10 against "
    "the whole clean answer. Every point is scored",
)

DURING_TRAINING = Protocol(
    (Stage("untargeted", _UNTARGETED, 10),), "APGD for 10 steps against the tokens that carry the score"
)

STANDARD = Protocol(
    (
        *QUICK.stages,
        Stage("untargeted, long", _UNTARGETED, 100),
        *(Stage(f"targeted {rank}, long", partial(ranked, rank), 100 if rank <= 3 else 30) for rank in range(1, 10)),
        *(Stage(f"restart {number}", _UNTARGETED, 50, start="corner") for number in (1, 2)),
        Stage("whole answer, long", own_answer, 50),
        Stage("encoder", None, 50),
        Stage("after the encoder", _UNTARGETED, 50, start="last", first_step=0.5),
        Stage("square", _UNTARGETED, 1000, "square"),
        Stage("square, long", _if_square_leads, 5000, "square"),
    ),
    "all of quick; APGD for 100 steps against the tokens that carry the score, 100 towards each of the three likeliest "
    "wrong answers and 30 towards each of six more; two restarts of 50; 50 against the whole clean answer; 50 on the "
    "encoder's features and 50 more from there; and 1,000 queries of the gradient-free Square attack, or 6,000 where "
    "it gets further than the gradients did",
)
