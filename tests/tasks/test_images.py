"""Images in rows, however they are given."""

import base64
import io
import json
import struct
import zlib
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

from steadyrl.core.episodes import text_of
from steadyrl.core.errors import InputError, RunError
from steadyrl.core.recipe import Data
from steadyrl.tasks.dataset import load_tasks
from steadyrl.tasks.images import to_image_ref
from tests.support.vision import picture

FIRST, SECOND = picture(1), picture(2, 8, 8)


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def from_rows(rows, **data):
    return load_tasks("<python>:train", Data(train="unused", **data), {"<python>:train": rows})


def shown(task):
    return [image.open().tobytes() for image in task.images]


@pytest.fixture(autouse=True)
def files(_in_a_scratch_folder):
    Path("data/pics").mkdir(parents=True)
    FIRST.save("data/pics/first.png")
    SECOND.save("data/pics/second.png")


@pytest.mark.parametrize(
    "value",
    [
        *("data/pics/first.png", Path("data/pics/first.png"), "data\\pics\\first.png", FIRST, np.array(FIRST)),
        *(encoded(FIRST), encoded(FIRST, "BMP"), {"bytes": encoded(FIRST), "path": "gone.png"}),
        {"bytes": None, "path": "data/pics/first.png"},
        "data:image/png;base64," + base64.b64encode(encoded(FIRST)).decode(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_every_form_gives_the_same_pixels(value):
    parts = [{"type": "image", "image": value}, {"type": "text", "text": "what?"}]
    rows = [{"prompt": "what?", "Image": value}, {"prompt": "what?", "images": [value]}]
    for task in from_rows([*rows, {"prompt": [{"role": "user", "content": parts}]}]):
        assert shown(task) == [FIRST.tobytes()]
        assert task.messages[0]["content"] == [{"type": "image"}, {"type": "text", "text": "what?"}]
        assert len(json.dumps([task.prompt, task.columns])) < 200  # no pixels travel to the rewards


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "saved", "yaml"])
def test_rows_with_none_one_and_two_images_in_each_source(kind):
    cells = [[], ["pics/first.png"], ["pics/second.png", "pics/first.png"]]
    rows = [{"prompt": text, "images": cell} for text, cell in zip(("a", "b", "<image>c<image>"), cells, strict=True)]
    source = f"data/tasks.{kind}"
    if kind == "csv":
        Path(source).write_text(
            'prompt,images\na,\nb,pics/first.png\n<image>c<image>,"[""pics/second.png"", ""pics/first.png""]"'
        )
    elif kind in ("parquet", "saved"):
        rows = [row | {"images": [Image.open(f"data/{name}").copy() for name in row["images"]]} for row in rows]
        features = datasets.Features(prompt=datasets.Value("string"), images=datasets.List(datasets.Image()))
        dataset = datasets.Dataset.from_list(rows, features)
        (dataset.to_parquet if kind == "parquet" else dataset.save_to_disk)(source)
    else:
        Path(source).write_text(json.dumps(rows) if kind == "yaml" else "\n".join(map(json.dumps, rows)))
    tasks = load_tasks(str(Path(source).absolute()), Data(train=source), {})
    assert [shown(task) for task in tasks] == [[], [FIRST.tobytes()], [SECOND.tobytes(), FIRST.tobytes()]]
    assert [text_of(task.messages[0]) for task in tasks] == ["a", "<image>b", "<image>c<image>"]


def test_a_template_a_column_name_and_a_folder():
    row = {"question": "what?", "photo": "first.png"}
    (task,) = from_rows([row], template="Q: {{ question }} <image>", image_column="Photo", image_folder="data/pics")
    assert (text_of(task.messages[0]), shown(task), task.columns) == ("Q: what? <image>", [FIRST.tobytes()], row)


def test_photos_are_turned_upright_and_transparency_is_white():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert to_image_ref(encoded(FIRST, "JPEG", exif=exif)).open().size == (16, 24)
    assert to_image_ref(Image.new("RGBA", (2, 2))).open().getpixel((0, 0)) == (255, 255, 255)
    assert to_image_ref(Image.new("I;16", (2, 2), 257 * 100)).open().getpixel((0, 0)) == (100, 100, 100)


def claiming(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return encoded(FIRST)[:12] + header + struct.pack(">I", zlib.crc32(header)) + encoded(FIRST)[33:]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "missing.png"}, r"missing\.png does not exist.*image_folder"),
        ({"image": encoded(FIRST)[:-200]}, "is damaged"),
        ({"image": b"%!PS-Adobe-3.0 EPSF-3.0\n"}, "none of the formats"),
        ({"image": claiming(11_000, 11_000)}, "over the limit of 100,000,000 pixels"),
        ({"image": claiming(60_000, 60_000)}, "over the limit of 100,000,000 pixels"),
        ({"image": "https://example.invalid/a.png"}, "nothing is downloaded"),
        ({"image": np.zeros((4, 4, 3))}, "array of uint8"),
        ({"images": [FIRST] * 257}, "over the limit of 256"),
        ({"prompt": "<image><image>", "image": FIRST}, "2 image placeholders, and the row has 1 image"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "1 image placeholder, and the row has 0"),
        ({"prompt": [{"role": "user", "content": [{"type": "video"}]}]}, "not text or an image"),
    ],
)
def test_a_bad_image_is_named_by_its_row(row, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        from_rows([{"prompt": "fine"}, {"prompt": "a", **row}])


def test_a_damaged_image_in_a_dataset_is_named_by_its_row():
    cells = [{"bytes": content, "path": None} for content in (encoded(FIRST), encoded(FIRST)[:-200])]
    dataset = datasets.Dataset.from_dict({"prompt": ["a", "b"], "image": cells}).cast_column("image", datasets.Image())
    with pytest.raises(InputError, match="row 2: the image is damaged"):
        from_rows(dataset)


def test_an_edited_image_is_noticed():
    rows = [{"prompt": "a", "image": "data/pics/first.png"}]
    before = from_rows(rows)
    SECOND.save("data/pics/first.png")
    assert from_rows(rows).fingerprint != before.fingerprint
    with pytest.raises(RunError, match=r"first\.png has changed"):
        shown(before[0])
