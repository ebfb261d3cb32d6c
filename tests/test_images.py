import io
import json
import logging
import os

import datasets
import numpy as np
import pytest
from PIL import Image, ImageOps

from tests import tiny
from trl_adpo import load_images
from trl_adpo.data import list_images
from trl_adpo.images import UnreadableImageError, decoding, read_image, to_picture

COLOUR = (200, 100, 50)
PLAIN = Image.new("RGB", (8, 6), COLOUR)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.new("L", (8, 6), 90), (90, 90, 90)),
        ("bits.png", Image.new("1", (8, 6), 1), (255, 255, 255)),
        ("cmyk.jpg", PLAIN.convert("CMYK"), COLOUR),
        ("palette.gif", PLAIN.quantize(4), COLOUR),
        ("clear.png", Image.new("RGBA", (8, 6), (0, 0, 0, 0)), (255, 255, 255)),
        ("half.png", Image.new("LA", (8, 6), (0, 128)), (127, 127, 127)),
        ("deep.png", Image.fromarray(np.full((6, 8), 257 * 90, np.uint16)), (90, 90, 90)),
        ("dark.tif", Image.fromarray(np.full((6, 8), 200, np.uint16)), (1, 1, 1)),
        ("deep.pgm", Image.fromarray(np.full((6, 8), 257 * 90, np.uint16)), (90, 90, 90)),
        ("float.tif", Image.fromarray(np.full((6, 8), 0.2, np.float32)), (51, 51, 51)),
        ("UPPER.WEBP", PLAIN, COLOUR),
        ("IMG_0001.HEIC", PLAIN, COLOUR),
    ],
)
def test_files_load_as_they_look(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    (row,) = load_images(tmp_path)
    assert row["image"].mode == "RGB"
    assert np.abs(np.array(row["image"]).astype(int) - expected).max() <= 2


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "heic"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    tiny.images(1)[0].save(path := tmp_path / f"turned.{suffix}", exif=exif)
    expected = np.array(ImageOps.exif_transpose(Image.open(path)))
    assert np.array_equal(read_image(path), expected)
    assert np.array_equal(read_image(read_image(path)), expected)


def test_a_broken_exif_block_does_not_lose_the_photo(tmp_path):
    PLAIN.save(tmp_path / "a.jpg", exif=b"Exif\0\0garbage")
    assert read_image(tmp_path / "a.jpg").size == PLAIN.size


def test_every_spelling_of_an_image_reads_the_same():
    image = tiny.images(1)[0]
    image.save(buffer := io.BytesIO(), "PNG")
    picture = to_picture(image)
    for source in (
        image,
        buffer.getvalue(),
        {"bytes": buffer.getvalue(), "path": None},
        np.array(image),
        picture,
        picture / 255,
    ):
        assert read_image(source).tobytes() == image.tobytes()


def test_a_tree_is_listed_by_content_not_by_tidy_names(tmp_path):
    for name in ("test/a.JPEG", "train/b", "c.dat", ".cache/d.png", "__MACOSX/e.png", "._f.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        PLAIN.save(tmp_path / name, "PNG")
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "LICENSE").write_text("hello")
    (tmp_path / "test" / "loop").symlink_to(tmp_path)
    assert list_images(tmp_path) == ["c.dat", "test/a.JPEG", "train/b"]
    assert [row["image"].size for row in load_images(tmp_path)] == [PLAIN.size] * 3


def test_nothing_is_opened_until_a_row_is_read(photos, monkeypatch):
    monkeypatch.setattr(Image, "open", None)
    assert len(load_images(photos)) == 6


def test_a_file_name_in_another_encoding_loads(tmp_path):
    PLAIN.save(tmp_path / os.fsdecode(b"caf\xe9.png"))
    PLAIN.save(tmp_path / "100%25.png")
    assert [row["image"].size for row in load_images(tmp_path)] == [PLAIN.size] * 2


def test_an_image_past_the_limit_is_named(photos, monkeypatch, caplog):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 1100)
    with pytest.raises(UnreadableImageError, match=r"0\.png is past the limit of 1,100 pixels"):
        read_image(photos / "0.png")
    with caplog.at_level(logging.WARNING):
        assert [row["image"] is not None for row in load_images(photos)][:2] == [False, True]
    assert "0.png is past the limit" in caplog.text


@pytest.mark.parametrize("streaming", [False, True])
def test_json_lines_as_windows_saves_them(photos, monkeypatch, streaming):
    rows = [
        {"image": "photos/0.png"},
        {"image": "photos\\1.png", "prompt": "qué?", "adversarial_image": "photos/1.png"},
    ]
    path = photos.parent / "rows.jsonl"
    path.write_text("\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows), encoding="utf-8-sig")
    monkeypatch.chdir("/")
    first, second = load_images(path, streaming=streaming)
    assert (first["image"].size, first["prompt"], first["adversarial_image"]) == (tiny.SIZES[0], None, None)
    assert (second["prompt"], second["adversarial_image"].size) == ("qué?", tiny.SIZES[1])


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("column", ["image", "img", "images"])
def test_parquet_with_a_broken_first_row(tmp_path, column, streaming):
    PLAIN.save(buffer := io.BytesIO(), "PNG")
    stored, kind = (
        [{"bytes": b"broken", "path": "a.png"}, {"bytes": buffer.getvalue(), "path": "b.png"}],
        datasets.Image(),
    )
    if column == "images":
        stored, kind = [[item] for item in stored], datasets.List(kind)
    datasets.Dataset.from_dict({column: stored}).cast_column(column, kind).to_parquet(tmp_path / "rows[1].parquet")
    first, second = (
        row.get("image") or row.get("images") for row in load_images(tmp_path / "rows[1].parquet", streaming=streaming)
    )
    assert first is None
    assert (second[0] if column == "images" else second).getpixel((0, 0)) == COLOUR


def test_a_hub_name_is_streamed(monkeypatch):
    def load_dataset(path, name, split, streaming):
        assert (path, split, streaming) == ("someone/photos", "validation", True)
        return datasets.Dataset.from_dict({"jpg": [PLAIN]}).to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert [row["image"].size for row in load_images("someone/photos", "validation")] == [PLAIN.size]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b"", "No images"),
        ("a.jsonl", b'{"name": "a.png"}', "image=NAME"),
        ("a.jsonl", b'{"image": "a.png",}', "line 1"),
        ("a.jsonl", '{"image": "a.png"}'.encode("utf-16"), "UTF-8"),
        ("a.parquet", b"nothing", "not a readable Parquet"),
        ("a.csv", b"image", "no rows"),
        ("a.csv", b"image,caption\na.png,a cat, asleep", "line 2: a cell has no column name"),
        ("a.csv", b'image,caption\na.png,"a cat', "line 2: not valid CSV"),
        ("a.json", b'[{"image": "a.png"},\n]', "line 1, column 20.*trailing comma"),
        ("a.tar", b"nothing", "cannot be read as webdataset"),
        ("a.xlsx", b"PK", "not a folder"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        load_images(tmp_path / name)


def test_no_images_at_all(tmp_path):
    with pytest.raises(ValueError, match="No images"):
        load_images(tmp_path)
    with pytest.raises(FileNotFoundError, match="neither"):
        load_images("photos/")


def test_a_json_array_reads_like_json_lines(photos):
    (photos / "rows.json").write_text(json.dumps([{"image": "0.png"}, {"image": "1.png"}], indent=2))
    assert [row["image"].size for row in load_images(photos / "rows.json")] == tiny.SIZES[:2]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_damaged_file_loads_or_is_called_unreadable(kind):
    tiny.images(1)[0].save(buffer := io.BytesIO(), kind)
    generator, outcomes = np.random.default_rng(0), set()
    for _ in range(60):
        damaged = np.frombuffer(buffer.getvalue(), np.uint8).copy()
        damaged[generator.integers(0, 160, 2)] ^= 1 << int(generator.integers(8))
        try:
            outcomes.add(read_image(damaged.tobytes()).mode)
        except UnreadableImageError:
            outcomes.add("unreadable")
    assert "unreadable" in outcomes <= {"RGB", "unreadable"}
