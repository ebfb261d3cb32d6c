"""A vision-language model as pixels -> features -> answers and log-probabilities. All per-family knowledge."""

from .answering import AnsweringModel, Encoding, Reply, Scores
from .chat import Prompt
from .encoders import ContrastiveEncoder, load_encoder, load_text_encoder
from .loading import load_model, load_processor
from .matching import TextMatcher
from .vlm import VisionLanguageModel
from .wrapping import load_vlm, wrap

__all__ = [
    "AnsweringModel",
    "ContrastiveEncoder",
    "Encoding",
    "Prompt",
    "Reply",
    "Scores",
    "TextMatcher",
    "VisionLanguageModel",
    "load_encoder",
    "load_model",
    "load_processor",
    "load_text_encoder",
    "load_vlm",
    "wrap",
]
