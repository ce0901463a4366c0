import json

import numpy as np
import pytest
from PIL import Image

from dataserver_client import DataServerError, UsageError
from support.arrays import noise, with_palette, write_hdf5, write_pictures
from support.daemon import command
from support.data import checksums, datum, write_datums, write_entries, write_folder, write_values
from support.prototxt import layer, write_net

pytestmark = pytest.mark.slow

ORANGE = (250, 120, 10)


@pytest.fixture
def report(cli):
    return lambda *words: json.loads(cli("inspect", *words, "--json").stdout)


@pytest.fixture
def orange(tmp_path):
    """Raw Datums, so BGR."""
    planes = np.broadcast_to(np.uint8(ORANGE[::-1])[:, None, None], (3, 3, 8, 12))
    return write_datums(tmp_path / "db", planes, range(3))


def share_of(colour, path):
    return (np.asarray(Image.open(path)) == colour).all(axis=2).mean()


def test_a_folder(cli, report, tmp_path):
    folder = write_folder(tmp_path / "photos", 6, classes=3)
    found = report(folder)
    assert (found["format"], found["records"]) == ("folder", 6)
    assert found["classes"] == ["class_000", "class_001", "class_002"]
    assert found["fields"][0]["sampled"] == {"records": 6, "width": [48, 83], "height": [48, 71]}
    assert found["first_keys"][:2] == ["class_000/000000.jpg", "class_000/000003.jpg"]
    assert "width 48 to 83, height 48 to 71" in cli("inspect", folder).stdout


def test_settings_and_constants(report, tmp_path):
    file = write_hdf5(tmp_path / "x.h5", {"a": noise((9, 6, 6, 3), "uint8"), "gain": 2.5})
    found = report(file, "--set", "select.photo=a", "--set", 'kinds={photo="image"}')
    assert [(field["name"], field["kind"]) for field in found["fields"]] == [("photo", "image")]
    assert report(file)["constants"]["gain"]["value"] == "2.5"
    assert report(file, "--set", "axis=1")["records"] == 6


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--set", "axis"], "KEY=VALUE"),
        (["--set", "formt=raw"], "did you mean 'format'"),
        (["--set", "select=[a"], "not valid TOML"),
        (["--dataset", "train"], "leave out --dataset"),
        (["--count", "3"], "add --preview"),
    ],
)
def test_wrong_usage(cli, orange, words, message):
    with pytest.raises(UsageError, match=message):
        cli("inspect", orange, *words)


def test_a_config_shows_each_dataset_despite_a_missing_one(cli, report, orange, tmp_path):
    config = tmp_path / "c.toml"
    config.write_text('[datasets]\ngone = "nowhere"\nthere = "db"\n')
    result = cli("inspect", config, "--json")
    gone, there = json.loads(result.stdout)["datasets"].values()
    assert (result.exit_code, there["records"]) == (1, 3)
    assert "does not exist" in gone["error"]
    assert report(config, "--dataset", "there") == there
    with pytest.raises(UsageError, match="gone, there; choose one with --dataset"):
        cli("inspect", config, "--preview", tmp_path / "s.png")


def test_a_nets_layers(report, orange, tmp_path):
    train = layer(transform="crop_size: 4", rules="include { phase: TRAIN }")
    net = write_net(tmp_path / "nets", train, layer(rules="include { phase: TEST }"))
    found = report(net, "--root", tmp_path, "--check")["datasets"]
    shapes = {name: one["fields"][0]["shape"] for name, one in found.items()}
    assert shapes == {"train": [4, 4, 3], "test": [8, 12, 3]}
    assert report(net, "--phase", "test", "--check") == found["test"]


def test_keys_are_plain_text(tmp_path):
    key = b"[red]\x1b[2J\n\xff"
    sound = datum(noise((1, 4, 4), "uint8"), 0)
    database = write_entries(tmp_path / "db", [(key, b"junk"), (b"a", sound), (b"b", sound)])
    result = command("inspect", database, "--check")
    assert result.returncode == 1
    assert result.stdout.count(r"[red]\x1b[2J\n\xff") == 2
    assert "\x1b" not in result.stdout + result.stderr


def test_check_finds_damage_past_the_header_but_allows_any_size(cli, tmp_path):
    folder = write_folder(tmp_path / "photos", 9, classes=0)
    result = cli("inspect", folder, "--check")
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, "Checked 9 records: none bad")
    file = folder / "000007.jpg"
    file.write_bytes(file.read_bytes()[:-200])
    result = cli("inspect", folder, "--check", "--json")
    (bad,) = json.loads(result.stdout)["bad_records"]
    assert (result.exit_code, bad["record"], bad["key"]) == (1, 7, "000007.jpg")
    assert "truncated" in bad["reason"].lower()


def test_check_lists_more_than_one_loader_does(report, tmp_path):
    sound = datum(noise((1, 2, 2), "uint8"), 0)
    bad = list(range(1200, 2300))
    database = write_values(tmp_path / "db", [sound] * 1200 + [sound[:7]] * 1100 + [sound] * 300)
    assert [row["record"] for row in report(database, "--check")["bad_records"]] == bad


def test_check_reads_a_source_of_no_weight(report, orange, tmp_path):
    sound = datum(noise((3, 8, 12), "uint8"), 0)
    write_values(tmp_path / "rare", [sound, sound, b"junk"])
    (tmp_path / "c.toml").write_text('[datasets.x]\nsources = ["db", "rare"]\nweights = [1, 0]')
    found = report(tmp_path / "c.toml", "--dataset", "x", "--check")
    assert [bad["record"] for bad in found["bad_records"]] == [5]


def test_a_configs_python(report, tmp_path):
    (tmp_path / "inspected.py").write_text(
        "import numpy as np\n"
        "class Rows:\n"
        "    def __len__(self): return 4\n"
        f"    def __getitem__(self, n): return np.full((9, 9, 3), {ORANGE}, 'u1'), 1 // (n - 2)\n"
        "def build(): return Rows()\n"
        "def swap(pixels): return pixels[..., ::-1]\n"
    )
    (tmp_path / "c.toml").write_text(
        '[datasets.x]\npython = "inspected:build"\n'
        'transforms = [{ name = "Python", fn = "inspected:swap", input = "numpy" }]'
    )
    found = report(tmp_path / "c.toml", "--check", "--preview", tmp_path / "s.png")
    assert [bad["record"] for bad in found["bad_records"]] == [2]
    assert share_of(ORANGE[::-1], tmp_path / "s.png") > 0.2


def test_preview_has_true_colours(cli, orange, tmp_path):
    sheet = tmp_path / "sheet.png"
    cli("inspect", orange, "--preview", sheet)
    assert share_of(ORANGE, sheet) > 0.2
    cli("inspect", orange, "--preview", sheet, "--set", "stored_color=rgb")
    assert share_of(ORANGE[::-1], sheet) > 0.2
    cli("inspect", write_net(tmp_path, layer(transform="scale: 0.01")), "--preview", sheet)
    assert share_of((255, 117, 0), sheet) > 0.2


def test_preview_shows_transforms_and_masks(cli, tmp_path):
    pixels, classes = np.zeros((30, 30, 3), np.uint8), np.ones((30, 30), np.uint8)
    pixels[10:20, 10:20], classes[10:20, 10:20] = ORANGE, 255
    write_pictures(tmp_path, {"images/a.png": pixels, "masks/a.png": with_palette(classes)})
    config, sheet = tmp_path / "c.toml", tmp_path / "sheet.png"
    config.write_text('[datasets.x]\nzip = { image = "images", mask = "masks" }')
    cli("inspect", config, "--preview", sheet)
    whole = share_of(ORANGE, sheet), share_of((255, 255, 255), sheet)
    cli("inspect", config, "--preview", sheet, "--set", 'transforms=[{name="CenterCrop",size=10}]')
    cropped = share_of(ORANGE, sheet), share_of((255, 255, 255), sheet)
    assert np.divide(cropped, whole) == pytest.approx([9, 9], rel=0.1)


def test_preview_harms_no_file(cli, orange, tmp_path):
    photos = write_folder(tmp_path / "photos", 4)
    elsewhere = write_folder(tmp_path / "elsewhere", 1, classes=0)
    (photos / "linked").symlink_to(elsewhere)
    (tmp_path / "list.txt").write_text("elsewhere/000000.jpg 0\n")
    (tmp_path / "notes.png").write_text("no image")
    (tmp_path / "link.jpg").symlink_to(elsewhere / "000000.jpg")
    before = checksums(tmp_path)
    for dataset, out, message in [
        (photos, "photos/class_000/new.png", "inside the dataset"),
        (photos, "elsewhere/new.png", "inside the dataset"),
        (orange, "db/new.png", "inside the dataset"),
        (orange / "data.mdb", "db/new.png", "inside the dataset"),
        (tmp_path / "list.txt", "elsewhere/000000.jpg", "inside the dataset"),
        (tmp_path / "list.txt", "link.jpg", "inside the dataset"),
        (photos, "notes.png", "not an image"),
        (photos, "list.txt", "writes .png"),
        (photos, "missing/new.png", "cannot write"),
    ]:
        with pytest.raises(DataServerError, match=message):
            cli("inspect", dataset, "--preview", tmp_path / out)
    with pytest.raises(UsageError, match="need positions"):
        cli("inspect", photos, "--preview", tmp_path / "new.png", "--count", 2)
    assert checksums(tmp_path) == before


def test_preview_of_a_plan(cli, tmp_path):
    from dataserver.cli.plan_picture import draw_plan
    from dataserver_client import plan_batches

    scan = noise((60, 2))
    file = write_hdf5(tmp_path / "scan.h5", {"data": noise((60, 5, 5)), "scan": scan})
    plan = "--world-size", 3, "--count", 4, "--method", "spread"
    cli("inspect", file, "--preview", tmp_path / "found.png", *plan)
    draw_plan(scan, plan_batches(scan, 3, 4, "spread"), tmp_path / "expected.png")
    assert (tmp_path / "found.png").read_bytes() == (tmp_path / "expected.png").read_bytes()


def test_a_name_as_serve_takes_it(cli, orange):
    with pytest.raises(UsageError, match="only `serve` takes NAME=PATH"):
        cli("inspect", f"train={orange}")
