"""One file a task: its prompt, its score, and the objectives that lower that score."""

from .captions import Captions
from .choices import Choices
from .classes import Classes
from .matching import Matching, Retrieval, SameChoice, ZeroShot
from .photos import Photos
from .task import Answer, AnswerObjective, Task
from .vqa import VQA
from .yes_no import YesNo

TASKS: dict[str, type[Task]] = {task.name: task for task in (Captions, VQA, YesNo, Choices, Classes, Photos)}
# What a CLIP or SigLIP does in place of each.
MATCHING_TASKS: dict[str, type[Matching]] = {"classes": ZeroShot, "captions": Retrieval, "photos": SameChoice}

__all__ = ["MATCHING_TASKS", "TASKS", "Answer", "AnswerObjective", "Matching", "Retrieval", "SameChoice", "Task"]
