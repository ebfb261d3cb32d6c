"""What differs between families of vision-language models. One that is not listed gets the defaults."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

# Qwen keeps its projectors inside the tower. Their shapes follow the language model, so they never move with a tower.
PROJECTORS_IN_A_TOWER = ("merger.", "deepstack_merger_list.")
PLAINLY_CAUSAL_LANGUAGE_MODELS = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True)
class Family:
    """How a family departs from the common mechanism.

    Attributes:
        shares_prompts: Several answers can follow one prompt in a row. It must build no positions or masks of its own.
        stacks_features: Its `forward` takes all images' features as one tensor, and not as a list.
        nests_images: Its image processor takes a list of images for each row.
        overview_tile: The place of the tile that shows the whole image.
        answer_token_type: The `token_type_ids` of an answer's tokens.
        has_q_former: It generates from pixels alone, so it can be attacked and evaluated but not trained.
    """

    shares_prompts: bool = False
    stacks_features: bool = False
    nests_images: bool = False
    overview_tile: int = -1
    answer_token_type: int = 0
    has_q_former: bool = False


FAMILIES = {
    "llava": Family(shares_prompts=True, overview_tile=0),
    "llava_next": Family(shares_prompts=True, overview_tile=0),
    "llava_onevision": Family(shares_prompts=True, overview_tile=0, nests_images=True),
    "idefics3": Family(shares_prompts=True, nests_images=True),
    "smolvlm": Family(shares_prompts=True, nests_images=True),
    "internvl": Family(shares_prompts=True, stacks_features=True),
    "qwen2_vl": Family(),
    "qwen2_5_vl": Family(),
    "qwen3_vl": Family(),
    "gemma3": Family(stacks_features=True),
    "paligemma": Family(stacks_features=True, answer_token_type=1),  # it attends both ways within type 0
    "blip-2": Family(has_q_former=True),
    "instructblip": Family(has_q_former=True),
}


def family_of(config: PreTrainedConfig) -> Family:
    return FAMILIES.get(config.model_type, Family())
