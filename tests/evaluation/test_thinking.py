import pytest
import torch

from tests import tiny
from tests.evaluation.helpers import kinds, records, scores, write_rows
from trl_adpo import evaluate
from trl_adpo.images import to_picture
from trl_adpo.models import wrap

THOUGHTS = "yes a cat sits on the red grass . this dog runs in blue maybe ?"


@pytest.fixture(scope="module", params=["the template opens the thoughts", "the model opens them"])
def thinker(request):
    """It thinks of "yes" for longer than an answer may be, and then says no."""
    model, processor = tiny.build("llava")
    processor.tokenizer.add_tokens(["<think>", "</think>"])
    torch.manual_seed(0)
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    text = f"<think> {THOUGHTS} </think> no </s>"
    if "template" in request.param:
        processor.chat_template = processor.chat_template.replace("ASSISTANT :{%", "ASSISTANT : <think>{%")
        text = text.removeprefix("<think>")
    vlm, ids = wrap(model, processor), processor.tokenizer(text)["input_ids"]
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60):
        encodings = vlm.view([to_picture(image) for image in tiny.images(2)], ["a cat ?"] * 2)
        vlm.score(encodings, [ids] * 2).log_probs.mean().neg().backward()
        optimizer.step()
        optimizer.zero_grad()
    return vlm


@pytest.mark.parametrize("labels", [{"label": "no"}, {"answers": ["no"]}])
def test_a_thinking_model_is_scored_on_its_answer(thinker, photos, tmp_path, labels):
    rows = [{"image": f"{index}.png", "question": "a cat ?", **labels} for index in range(2)]
    settings = {
        "model": thinker,
        "data": write_rows(photos / "rows.jsonl", rows),
        "prompt": "{question}",
        "examples": 0,
    }
    assert scores(evaluate(**settings, epsilon="1/255", steps=2, output_dir=tmp_path / "out"))["clean"] == 100
    for number in (0, 2):
        assert [(each["answer"], each["score"]) for each in records(tmp_path / "out", number)] == [("no", 100)] * 2

    cut = evaluate(**settings, epsilon=0, max_thinking_length=1, output_dir=tmp_path / "cut")
    assert (scores(cut)["clean"], "unfinished_thoughts" in kinds(cut)) == (0, True)
