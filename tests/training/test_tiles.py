"""Training covers what the saved processor will show the tower."""

import pytest
import torch
from datasets import Dataset

from tests import tiny
from tests.training.helpers import given_pairs, stock, trainer_for
from trl_adpo.images import to_picture
from trl_adpo.shipping.card import model_card
from trl_adpo.training.crops import shown
from trl_adpo.training.rows import read_rows


@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
def test_a_tile_is_as_large_a_part_of_the_photo_as_the_processor_cuts(saved, tmp_path, family):
    image, (_, processor) = tiny.images(1)[0].resize((96, 96)), stock(saved(family))
    across = (len(processor.image_processor([[image]])["pixel_values"][0]) - 1) ** 0.5
    trainer = trainer_for(saved(family), tmp_path, tile_share=1.0)
    rows = read_rows([{"image": image, "question": "what ?", "chosen": "a cat"}], None)["rows"].readable
    with shown(trainer.vlm, rows, trainer.args, 0, 1) as (whole, tile):
        assert whole is rows[0]
    side = round(96 / across)
    places = to_picture(image).unfold(1, side, 1).unfold(2, side, 1).permute(1, 2, 0, 3, 4)
    assert (places == tile.pixels).flatten(2).all(2).any()
    assert (tile.data.question, tile.data.best_answer) == (None, None)


def test_a_quarter_of_the_photos_give_one_by_default_and_training_draws_nothing_for_it(saved, tmp_path):
    trainer, rows = trainer_for(saved("smolvlm"), tmp_path), Dataset.from_dict({"image": tiny.images(200)})
    state = torch.get_rng_state()
    with shown(trainer.vlm, read_rows(list(rows), None)["rows"].readable, trainer.args, 0, 1) as views:
        assert 235 < len(views) < 265
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"tile_share": 1.0}, "one random tile of about 100% of the photos"),
        ({"tile_share": 0}, "did not cover tiles"),
        ({"do_image_splitting": True}, "used the processor's tiling"),
    ],
    ids=str,
)
def test_the_card_says_what_was_covered(saved, tmp_path, settings, said):
    trainer = trainer_for(saved("smolvlm"), tmp_path, given_pairs(), max_steps=1, **settings)
    trainer.train()
    trainer.save_model()
    assert said in (tmp_path / "README.md").read_text()


def test_the_card_says_nothing_of_tiles_that_were_not_recorded(saved, tmp_path):
    record = trainer_for(saved("smolvlm"), tmp_path, tile_share=0).publisher.record()
    assert "tiles" in model_card(record, "model", "hardened")
    del record.run["trained_with_tiling"]
    assert "tiles" not in model_card(record, "model", "hardened")


@pytest.mark.parametrize(("family", "settings"), [("llava", {}), ("smolvlm", {"do_image_splitting": True})])
def test_tile_share_is_refused_where_it_would_do_nothing(saved, tmp_path, family, settings):
    with pytest.raises(ValueError, match="tile_share"):
        trainer_for(saved(family), tmp_path, tile_share=0.5, **settings)
