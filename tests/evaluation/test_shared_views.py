import pytest
import torch

from tests import tiny
from tests.evaluation.helpers import write_rows
from trl_adpo.evaluation.shared_views import SharedViews
from trl_adpo.images import to_picture
from trl_adpo.models import VisionLanguageModel, load_vlm

PROMPTS = ["what is this ?", "is this a red cat on the grass ?", "a dog ?"]


@pytest.mark.parametrize("family", tiny.TRAINABLE + tiny.BLIPS)
@torch.no_grad()
def test_each_question_scores_as_if_its_photo_were_encoded_for_it_alone(saved, family):
    vlm, images = load_vlm(saved(family)), tiny.images(3)
    views = SharedViews(vlm)
    for batch in ([0, 1, 0], [0, 0, 0], [2, 0, 1], [1, 2, 2]):
        pictures = [to_picture(images[at]) for at in batch]
        alone = [vlm.view([picture], [prompt])[0] for picture, prompt in zip(pictures, PROMPTS, strict=True)]
        shared, expected = (vlm.score(each, [[5, 6]] * 3).logits for each in (views(pictures, PROMPTS), alone))
        torch.testing.assert_close(shared, expected, atol=1e-4, rtol=1e-4)


def test_more_questions_about_a_photo_take_no_more_passes_of_the_tower(run, photos, monkeypatch):
    view, encoded = VisionLanguageModel.view, []

    def counted(self, pictures, prompts):
        encoded[-1] += len(pictures)
        return view(self, pictures, prompts)

    monkeypatch.setattr(VisionLanguageModel, "view", counted)
    for questions in (PROMPTS[:1], PROMPTS):
        rows = [{"image": f"{at}.png", "question": each, "label": "yes"} for at in range(6) for each in questions]
        encoded.append(0)
        data = write_rows(photos / "rows.jsonl", rows)
        run(f"out-{len(questions)}", data=data, prompt=None, epsilon=0, batch_size=2)
    assert encoded[0] == encoded[1] >= 6
