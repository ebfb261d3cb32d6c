"""Draw one word on each photo, to measure whether hardening has cost a model its reading.

    python benchmarks/drawn_words.py --photos held-out/ --output_dir words
    trl-adpo evaluate --model original hardened --data words/words.jsonl --epsilon 0 --output_dir report

The type runs from small print to a headline, because a smoothed tower loses the small print first.
"""

import argparse
import json
import random
from pathlib import Path

from PIL import ImageDraw, ImageFont

from trl_adpo import load_images
from trl_adpo.files import new_folder

WORDS = """anchor autumn balance border candle chapter copper danger engine factory freedom garlic harbour honest island
journey kingdom ladder lemon marble meadow needle orbit pepper puzzle quiet ribbon silver thunder velvet whisper yellow
""".split()  # noqa: SIM905
SIDE, TYPE_SIZES = 512, (10, 12, 16, 24)
PROMPT = "What word is written on the white label?"


def draw(photo, word, size, chance):
    """The word in black on a white label, at a random place."""
    picture, font = photo.convert("RGB").resize((SIDE, SIDE)), ImageFont.load_default(size)
    place = chance.uniform(size, SIDE - size - font.getlength(word)), chance.uniform(size, SIDE - 2 * size)
    pen = ImageDraw.Draw(picture)
    left, top, right, bottom = pen.textbbox(place, word, font)
    pen.rectangle((left - size / 3, top - size / 3, right + size / 3, bottom + size / 3), "white")
    pen.text(place, word, "black", font)
    return picture


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--limit", type=int, default=len(WORDS) * 2)
    options = parser.parse_args()
    chance, photos = random.Random(0), load_images(options.photos)
    words = chance.sample(WORDS, len(WORDS))
    with new_folder(options.output_dir) as folder, (folder / "words.jsonl").open("w") as rows:
        for index in range(min(options.limit, len(photos))):
            turn, place = divmod(index, len(words))
            word, size = words[place], TYPE_SIZES[(turn + place) % len(TYPE_SIZES)]
            draw(photos[index]["image"], word, size, chance).save(folder / (name := f"{size}-{index}.png"))
            print(json.dumps({"image": name, "prompt": PROMPT, "label": word}), file=rows)


if __name__ == "__main__":
    main()
