"""What an evaluation of CLIPs or SigLIPs takes from the settings and the data, and what it refuses."""

from collections.abc import Sequence

from ..data import Source
from ..data.texts import candidates, listed_names, require_no_conversation
from ..models.answering import THINKING_LENGTH
from .config import EvaluationConfig
from .samples import Sample
from .tasks import MATCHING_TASKS, Matching


def check_settings(config: EvaluationConfig, matches_texts: bool) -> None:
    of_matchers = {"texts": config.texts, "templates": config.templates}
    of_writers = {
        "prompt": config.prompt,
        "max_completion_length": config.max_completion_length,
        "max_thinking_length": config.max_thinking_length != THINKING_LENGTH,
        "do_image_splitting": config.do_image_splitting is not None,
    }
    for name, value in (of_writers if matches_texts else of_matchers).items():
        if value and matches_texts:
            raise ValueError(f"`{name}` does not apply to a CLIP or SigLIP, which takes `templates` and `texts`.")
        if value:
            raise ValueError(f"`{name}` is for a CLIP or SigLIP. A model that writes its answer takes `prompt`.")


def matching_task(config: EvaluationConfig, kind: str, samples: Sequence[Sample], source: Source) -> Matching:
    """The candidates come from all the samples, so a limit does not make the task easier."""
    require_no_conversation(source)
    if kind not in MATCHING_TASKS:
        raise ValueError(f"A CLIP or SigLIP cannot do the task `{kind}`. It takes {', '.join(MATCHING_TASKS)}.")
    references = [text for sample in samples for text in sample.references]
    if kind == "classes":
        listed = listed_names(config.class_names) if config.class_names else source.label_names or []
        offered = candidates([*listed, *sorted(references), *config.texts], config.templates)
    else:
        offered = candidates(config.texts, config.templates, references)
    if len(offered) < 2:
        raise ValueError(
            f"{source.name} gives a CLIP or SigLIP nothing to choose among. Use data with labels or captions, or give "
            "`texts`."
        )
    if absent := [target for target in config.target if target not in offered]:
        raise ValueError(f"`target` has {absent[0]!r}, which is none of the texts that the model chooses among.")
    return MATCHING_TASKS[kind](offered)
