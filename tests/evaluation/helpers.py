import json

from trl_adpo.images import read_picture
from trl_adpo.models import load_vlm

QUICK = {"steps": 3, "max_completion_length": 4, "examples": 0, "epsilon": "16/255", "prompt": "what is this ?"}


def scores(results):
    return {row["condition"]: row["score"] for row in results["scores"]}


def kinds(results):
    return {flag["kind"] for flag in results["flags"]}


def records(folder, condition, model=0):
    paths = sorted((folder / "records" / str(model) / str(condition)).iterdir())
    return [json.loads(path.read_text()) for path in paths]


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def labelled(saved, photos, row_for):
    """A data file whose labels are the model's own answers, so that it starts with full marks."""
    paths = sorted(photos.glob("*.png"))
    answers = load_vlm(saved("llava")).answer([read_picture(path) for path in paths], [QUICK["prompt"]] * 6, 4)
    rows = [{"image": path.name, **row_for(answer)} for path, answer in zip(paths, answers, strict=True)]
    return write_rows(photos / "rows.jsonl", rows)


def save(folder, model, processor):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
