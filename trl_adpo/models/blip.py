"""BLIP-2 and InstructBLIP, whose `generate` takes no encoded images and whose language model may be a T5."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from .answering import Encoding
from .vlm import VisionLanguageModel


class Blip(VisionLanguageModel):
    def tower_states(self, pictures: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        pixels = self._pixel_inputs(self.preprocess(pictures, self.device))
        with self.autocast():
            states = self.tower(**pixels).last_hidden_state
        return states[:, 1:], states

    @property
    def _encoder(self) -> PreTrainedModel:
        return self.model

    def _encoder_inputs(self, inputs: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        if "qformer_input_ids" not in inputs[0]:
            return {}
        rows = [row["qformer_input_ids"].to(self.device) for row in inputs]
        return {
            "qformer_input_ids": pad_sequence(rows, batch_first=True),
            "qformer_attention_mask": pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
        }

    def _embedded(self, encodings: Sequence[Encoding], answers: Sequence[Tensor] | None = None) -> dict[str, Tensor]:
        batch = self._batch(encodings, answers)
        embeddings = self.model.get_input_embeddings()(batch["input_ids"])
        features = torch.cat([encoding.features[0] for encoding in encodings]).to(embeddings)
        places = (batch["input_ids"] == self.config.image_token_id)[..., None]
        return {"inputs_embeds": embeddings.masked_scatter(places, features), "attention_mask": batch["attention_mask"]}

    def _generate(self, encodings: Sequence[Encoding], **settings: object) -> Tensor:
        output = self.model.language_model.generate(**self._embedded(encodings), **settings)
        return output if self.config.use_decoder_only_language_model else output[:, 1:]

    def _answer_logits(self, encodings: Sequence[Encoding], answers: Sequence[Tensor], mask: Tensor) -> Tensor:
        language_model = self.model.language_model
        if self.config.use_decoder_only_language_model:
            positions = self._answer_positions(encodings, mask)
            return language_model(
                **self._embedded(encodings, answers), logits_to_keep=positions, use_cache=False
            ).logits
        labels = pad_sequence(list(answers), batch_first=True).to(self.device)
        shifted = language_model.prepare_decoder_input_ids_from_labels(labels)
        return language_model(**self._embedded(encodings), decoder_input_ids=shifted, use_cache=False).logits
