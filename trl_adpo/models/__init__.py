"""A vision-language model as pixels -> features -> answers and log-probabilities. All per-family knowledge."""

from .chat import Prompt
from .encoders import ContrastiveEncoder, load_encoder, load_text_encoder
from .loading import load_model, load_processor, load_vlm, wrap
from .vlm import Encoding, Reply, Scores, VisionLanguageModel

__all__ = [
    "ContrastiveEncoder",
    "Encoding",
    "Prompt",
    "Reply",
    "Scores",
    "VisionLanguageModel",
    "load_encoder",
    "load_model",
    "load_processor",
    "load_text_encoder",
    "load_vlm",
    "wrap",
]
