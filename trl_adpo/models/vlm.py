"""The one mechanism for every family that writes: encode pictures once, then generate or score from the features."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, ProcessorMixin
from transformers.modeling_outputs import BaseModelOutputWithPooling

from .answering import THINKING_LENGTH, AnsweringModel, Encoding, Reply, Scores, as_grid
from .batches import can_pack, pack, token_batch
from .chat import Chat, Prompt
from .devices import sent
from .families import family_of
from .pixels import ImageInputs, Preprocessor, by_picture
from .tower import find_tower, unread_layers_skipped

_ANY_PICTURE = torch.zeros((3, 64, 64), dtype=torch.uint8)
_COSTLY_PADDING = 10**10  # tokens times weights


class VisionLanguageModel(AnsweringModel):
    """Wraps a transformers model and its processor."""

    chat: Chat

    def __init__(self, model: PreTrainedModel, processor: ProcessorMixin) -> None:
        self.model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.processor = processor
        find_tower(self.model)
        if not hasattr(processor, "image_processor"):
            raise ValueError(f"A processor with an image processor is needed, not {type(processor).__name__}.")
        if getattr(processor, "patch_size", 0) is None:
            raise ValueError(
                "This LLaVA processor has no `patch_size`, so it cannot count image tokens. Use a newer one."
            )
        if "mm_encoder_outputs" not in inspect.signature(type(self.model).forward).parameters:
            raise ValueError(f"{type(self.model).__name__} is not supported: it does not accept encoded images.")
        for part in self.model.modules():
            # On some CPUs, bitsandbytes repacks 4-bit weights at the first inference, for a kernel with no gradient.
            if getattr(part, "support_avx512bf16_for_cpu", False):
                part.support_avx512bf16_for_cpu = False
        self.config = self.model.config
        self.family = family_of(self.config)
        nested = self.family.nests_images or hasattr(processor.image_processor, "do_image_splitting")
        self.preprocess = Preprocessor(processor.image_processor, nested, **getattr(processor, "images_kwargs", {}))

        ends = self.model.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), processor.tokenizer.eos_token_id]
        stop_ids = [token for token in dict.fromkeys(ends) if token is not None]
        if not stop_ids:
            raise ValueError("Neither the tokenizer nor the generation config names an end token.")
        marks = (getattr(self.config, name, None) for name in ("image_token_id", "video_token_id"))
        self.placeholder_ids = [token for token in marks if token is not None and token < len(processor.tokenizer)]
        self.chat = Chat(processor, stop_ids, self.placeholder_ids)
        self.pad_id = processor.tokenizer.pad_token_id
        if self.pad_id is None:
            self.pad_id = stop_ids[0]

    @property
    def tower(self) -> PreTrainedModel:
        return self.model.get_encoder(modality="image")

    @property
    def frozen_dtype(self) -> torch.dtype:
        return self.model.get_input_embeddings().weight.dtype

    @property
    def language_model(self) -> PreTrainedModel:
        return self.model.get_decoder()

    def features(self, inputs: ImageInputs) -> Tensor:
        others = self._encoder_inputs([self.chat.prompt_inputs("?", _ANY_PICTURE)])
        return _rows(
            self._encoder.get_image_features(**self._pixel_inputs(inputs), **others, return_dict=True).pooler_output
        )

    def view(self, pictures: Sequence[Tensor], prompts: Sequence[Prompt]) -> list[Encoding]:
        inputs = [self.chat.prompt_inputs(prompt, picture) for prompt, picture in zip(prompts, pictures, strict=True)]
        with unread_layers_skipped(self.tower, self._read_layers):
            output = self._encode(pictures, **self._encoder_inputs(inputs))
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or [])]
        features = torch.stack([_rows(level) for level in levels])
        counts = [int((row["input_ids"] == self.config.image_token_id).sum()) for row in inputs]
        if sum(counts) != features.shape[1]:
            raise ValueError(
                f"The processor wrote {sum(counts)} image tokens but the model made {features.shape[1]} features. "
                "Use the processor that belongs to this model."
            )
        tokens = by_picture(_rows(self._read_tokens(output)), inputs)
        return [Encoding(*parts) for parts in zip(inputs, features.split(counts, dim=1), tokens, strict=True)]

    def tower_states(self, pictures: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        output = self._encode(pictures)
        return self._read_tokens(output), output.last_hidden_state

    def token_grid(self, picture: Tensor) -> Tensor:
        if hasattr(self.tower, "spatial_merge_size"):  # Qwen's tokens are in reading order only after merging
            (encoding,) = self.view([picture], ["?"])
            return encoding.features[0].unflatten(
                0, (encoding.inputs["image_grid_thw"][1:] // self.tower.spatial_merge_size).tolist()
            )
        return as_grid(self.tower_states([picture])[0][self.family.overview_tile])

    @torch.no_grad()
    def generate(self, encodings: Sequence[Encoding], max_new_tokens: int) -> list[list[int]]:
        if not encodings:
            return []
        with self.autocast():
            rows = self._generate(
                encodings,
                max_new_tokens=max_new_tokens,
                do_sample=False,
                num_beams=1,
                # A checkpoint's own values would stay on, and then the likeliest token is not the one written.
                repetition_penalty=1.0,
                encoder_repetition_penalty=1.0,
                no_repeat_ngram_size=0,
                use_cache=True,
                synced_gpus=False,  # sharded weights are gathered first, so ranks need not keep in step
                return_dict_in_generate=False,
                eos_token_id=self.chat.stop_ids,
                pad_token_id=self.pad_id,
                suppress_tokens=[*(self.model.generation_config.suppress_tokens or []), *self.placeholder_ids],
            ).tolist()
        return [self.chat.until_end(row) for row in rows]

    def reply(
        self, encodings: Sequence[Encoding], max_new_tokens: int, max_thinking_tokens: int = THINKING_LENGTH
    ) -> list[Reply]:
        prompts = [encoding.inputs["input_ids"] for encoding in encodings]
        rows = self.generate(encodings, max_new_tokens)
        cut_short = [
            row
            for row, ids in enumerate(rows)
            if ids[-1] not in self.chat.stop_ids and self.chat.answer_start(prompts[row], ids) != 0
        ]
        longer = self.generate([encodings[row] for row in cut_short], max_thinking_tokens + max_new_tokens)
        for row, ids in zip(cut_short, longer, strict=True):
            rows[row] = ids
        replies = []
        for prompt, ids in zip(prompts, rows, strict=True):
            start = self.chat.answer_start(prompt, ids)
            start = len(ids) if start is None else start
            ids = ids[: start + max_new_tokens]
            replies.append(Reply(ids, start, self.chat.decode(ids[start:])))
        return replies

    def score(self, encodings: Sequence[Encoding], answers: Sequence[list[int]]) -> Scores:
        """Only answer positions reach the output layer, and an encoding that is given twice is read once."""
        rows = [torch.tensor(answer, dtype=torch.long) for answer in answers]
        padded = sent(pad_sequence(rows, batch_first=True, padding_value=-1), self.device)
        ids, mask = padded.clamp(min=0), (padded >= 0).long()
        with self.autocast():
            logits = self._answer_logits(encodings, rows, mask).float().to(self.device)
        return Scores.of(logits, ids, mask)

    @property
    def _read_layers(self) -> list[int]:
        """Indices into the tower's hidden states. Empty where the model reads its output."""
        layer = getattr(self.config, "vision_feature_layer", None)
        return layer if isinstance(layer, list) else [] if layer is None else [layer]

    def _read_tokens(self, output: BaseModelOutputWithPooling) -> Tensor:
        if not self._read_layers or not output.hidden_states:
            return output.last_hidden_state
        tokens = torch.cat([output.hidden_states[index] for index in self._read_layers], dim=-1)
        return tokens[:, int(self.config.vision_feature_select_strategy == "default") :]

    @cached_property
    def _encoder_arguments(self) -> set[str]:
        return set(inspect.signature(self._encoder.get_image_features).parameters)

    @property
    def _encoder(self) -> PreTrainedModel:
        return self.model.base_model

    def _encoder_inputs(self, inputs: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        return {}

    def _pixel_inputs(self, inputs: ImageInputs) -> ImageInputs:
        inputs = inputs | {"pixel_values": inputs["pixel_values"].to(self.tower.dtype)}
        return {name: value for name, value in inputs.items() if name in self._encoder_arguments}

    def _encode(self, pictures: Sequence[Tensor], **inputs: Tensor) -> BaseModelOutputWithPooling:
        pixels = self._pixel_inputs(self.preprocess(pictures, self.device))
        with self.autocast():
            return self._encoder.get_image_features(**pixels, **inputs, return_dict=True)

    def _generate(self, encodings: Sequence[Encoding], **settings: object) -> Tensor:
        batch = self._batch(encodings)
        output = self.model.generate(**batch, mm_encoder_outputs=self._encoded(encodings), **settings)
        return output[:, batch["input_ids"].shape[1] :]

    def _answer_logits(self, encodings: Sequence[Encoding], answers: Sequence[Tensor], mask: Tensor) -> Tensor:
        groups = defaultdict(list)
        for row, encoding in enumerate(encodings):
            groups[id(encoding)].append(row)
        if len(groups) == len(encodings) or not can_pack(self.config):
            return self._logits(encodings, self._batch(encodings, answers), self._answer_positions(encodings, mask))
        shared = [rows for rows in groups.values() if len(rows) > 1]
        alone = [rows for rows in groups.values() if len(rows) == 1]
        # Rows of one answer would be padded to those of two. Ranks under ZeRO-3 must all make one pass.
        is_costly = len(alone) * mask.shape[1] * self._language_model_weights() > _COSTLY_PADDING
        logits: dict[int, Tensor] = {}
        for part in (shared, alone) if is_costly else (list(groups.values()),):
            logits |= self._packed_logits(encodings, answers, part, mask.shape[1])
        return torch.stack([logits[row] for row in range(len(encodings))])

    def _language_model_weights(self) -> int:
        weights = list(self.language_model.parameters())
        return 0 if hasattr(weights[0], "ds_id") else sum(weight.numel() for weight in weights)

    def _packed_logits(
        self, encodings: Sequence[Encoding], answers: Sequence[Tensor], groups: list[list[int]], width: int
    ) -> dict[int, Tensor]:
        shared = [encodings[rows[0]] for rows in groups]
        lengths = [[len(answers[row]) for row in rows] for rows in groups]
        packing = pack([len(encoding.inputs["input_ids"]) for encoding in shared], lengths, width, self.device)
        batch = self._batch(shared, [torch.cat([answers[row] for row in rows]) for rows in groups])
        batch |= {"attention_mask": packing.visible.to(self.frozen_dtype).log(), "position_ids": packing.positions}
        logits = self._logits(shared, batch, packing.predicting.flatten(1)).unflatten(1, packing.predicting.shape[1:])
        slots = logits.flatten(0, 1).unbind()
        return {
            row: slots[at * logits.shape[1] + slot] for at, rows in enumerate(groups) for slot, row in enumerate(rows)
        }

    def _logits(self, encodings: Sequence[Encoding], batch: dict[str, Tensor], positions: Tensor) -> Tensor:
        # Not through __call__: in training this runs inside the model's own call, whose hooks have fired already.
        encoded = self._encoded(encodings)
        return self.model.forward(**batch, mm_encoder_outputs=encoded, logits_to_keep=positions, use_cache=False).logits

    def _answer_positions(self, encodings: Sequence[Encoding], mask: Tensor) -> Tensor:
        last_prompt_token = sent(torch.tensor([len(each.inputs["input_ids"]) - 1 for each in encodings]), mask.device)
        return last_prompt_token[:, None] + torch.arange(mask.shape[1], device=mask.device) * mask

    def _batch(self, encodings: Sequence[Encoding], answers: Sequence[Tensor] | None = None) -> dict[str, Tensor]:
        batch = token_batch([encoding.inputs for encoding in encodings], answers, self.config, self.pad_id)
        grid = {name: sent(batch.pop(name), self.device) for name in batch.keys() & {"image_grid_thw"}}
        return dict(zip(batch, sent(torch.stack(list(batch.values())), self.device), strict=True)) | grid  # in one copy

    def _encoded(self, encodings: Sequence[Encoding]) -> dict[str, BaseModelOutputWithPooling]:
        first, *deeper = (
            [encoding.features[level] for encoding in encodings] for level in range(len(encodings[0].features))
        )
        stacked = self.family.stacks_features
        output = BaseModelOutputWithPooling(pooler_output=torch.cat(first)[None] if stacked else first)
        output["deepstack_features"] = deeper
        return {"image": output}


def _rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])
