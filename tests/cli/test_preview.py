"""What `inspect --preview` draws over a picture, and in place of one."""

import json

import numpy as np
import pytest

from dataserver.cli import overlays, preview
from dataserver.cli.contact_sheet import Leaf, cell_of, draw_sheet
from dataserver.cli.overlays import object_color
from dataserver_client import UsageError
from support.annotations import (
    coco_document,
    white_box,
    write_coco,
    write_image,
    write_voc,
    write_yolo,
)

FLIP = '{name="RandomHorizontalFlip",p=1}'


@pytest.fixture
def cells(cli, tmp_path, monkeypatch):
    """Previews a dataset, and returns the cells of its sheet."""
    drawn = []
    monkeypatch.setattr(preview, "draw_sheet", lambda *x: drawn.append(x[1]) or draw_sheet(*x))

    def run(*words):
        cli("inspect", *words, "--preview", tmp_path / "sheet.png")
        return drawn.pop()

    return run


def extent_of(color, tile):
    """Where a colour is, in the pixels of a picture that is 40 wide."""
    found = (np.asarray(tile.picture) == color).all(axis=2)
    return np.multiply(white_box(found * 255), 40 / tile.picture.width)


def test_boxes_masks_and_keypoints_follow_the_transforms(cells, tmp_path):
    first, empty, _ = cells(write_coco(tmp_path / "set"), "--set", f"transforms=[{FLIP}]")
    (tile,) = first.tiles
    x1, _, x2, y2 = extent_of(object_color(0), tile)  # The class's name stands above the box.
    assert [x1, x2, y2] == pytest.approx([20, 36, 18], abs=0.2)
    tinted, beside, point = (
        tile.picture.getpixel((x * 7, y * 7)) for x, y in ((30, 9), (22, 16), (34.5, 6.5))
    )
    assert beside == (255, 255, 255) != tinted != point == object_color(0)
    assert (first.captions, empty.captions) == (["labels: dog, cat"], ["labels: none"])


@pytest.mark.parametrize("views", [[f"[{FLIP}]"], ["[]", f"[{FLIP}]"]])
def test_each_view_has_its_own_boxes(cells, tmp_path, views):
    steps = f'transforms=[{{name="Views",views=[{",".join(views)}]}}]'
    (cell,) = cells(write_yolo(tmp_path / "set"), "--split", "val", "--set", steps)
    lefts = [extent_of(object_color(0), tile)[0] for tile in cell.tiles]
    assert lefts == pytest.approx([4, 20][-len(views) :], abs=0.2)


def test_any_datasets_boxes_are_drawn(cells, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((1, 30, 40, 3), "u1"), y=[[[4, 3, 20, 18]]])
    code = (
        "import numpy as np\n"
        "target = {'y': np.array([[4, 3, 20, 18]]), 'masks': np.ones((1, 30, 40), bool)}\n"
        "data = [(np.zeros((30, 40, 3), 'u1'), target)]"
    )
    (tmp_path / "boxed.py").write_text(code)
    (tmp_path / "c.toml").write_text('[datasets.x]\npython = "boxed:data"\nkinds = {y = "boxes"}')
    stored = tmp_path / "a.npz", "--set", 'kinds={x="image",y="boxes"}'
    for words in (stored, [tmp_path / "c.toml"]):
        (tile,) = cells(*words)[0].tiles
        assert extent_of(object_color(0), tile) == pytest.approx([4, 3, 20, 18], abs=0.2)
    assert any(tile.picture.getpixel((250, 180)))


def test_a_long_caption_takes_several_lines():
    def height(text):
        leaves = [
            Leaf(("image",), np.zeros((8, 8, 3), "u1"), None, None),
            Leaf(("text",), text, None, None),
        ]
        return draw_sheet("", [cell_of("", leaves, ())]).height

    assert height("A dog.") < height("A dog runs. " * 4) < height("A dog runs. " * 99)


def test_only_what_the_font_lacks_is_escaped(monkeypatch):
    for font, shown in ((object(), r"Bär\n\u732b"), (None, r"B\xe4r\n\u732b")):
        monkeypatch.setattr(overlays, "_system_font", lambda size, font=font: font)
        assert overlays.drawable("Bär\n猫") == shown


def test_check_finds_a_damaged_class_mask(cli, tmp_path):
    path = write_voc(tmp_path).with_name("val.txt")
    write_image(tmp_path / "SegmentationClass/c.png")
    assert "#ffffff" in cli("inspect", path, "--check", "--json").stdout


def test_a_clip_shows_its_first_frame(cells, tmp_path):
    clips = np.zeros((1, 3, 8, 8, 3), "u1")
    clips[0, 0] = 9
    np.savez(tmp_path / "a.npz", video=clips)
    (tile,) = cells(tmp_path / "a.npz", "--set", "kinds.video=video")[0].tiles
    assert (tile.title, np.unique(tile.picture).tolist()) == ("video 3 x 8x8", [9])


def test_a_sound_shows_its_waveform(cells, tmp_path):
    np.savez(tmp_path / "a.npz", audio=np.repeat(np.float32([[0, 1]]), 500, axis=1))
    (tile,) = cells(tmp_path / "a.npz", "--set", "kinds.audio=audio")[0].tiles
    assert tile.title == "audio 1 x 1,000 samples"
    rows = np.asarray(tile.picture)[..., 0].argmin(axis=0)
    assert (rows[0], rows[-1]) == (tile.picture.height // 2, 0)


def test_a_sheet_is_not_put_among_annotated_images(cli, tmp_path):
    path = write_yolo(tmp_path)
    with pytest.raises(UsageError, match="inside the dataset"):
        cli("inspect", path, "--split", "val", "--preview", tmp_path / "images/val/sheet.png")


def test_check_finds_a_damaged_mask(cli, tmp_path):
    document = coco_document()
    document["annotations"][1]["segmentation"]["counts"].pop()
    found = json.loads(cli("inspect", write_coco(tmp_path, document), "--check", "--json").stdout)
    assert [bad["key"] for bad in found["bad_records"]] == ["c.png"]
