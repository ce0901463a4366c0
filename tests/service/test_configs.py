import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from dataserver.service.config import _File, load_config
from dataserver_client import UsageError
from support.daemon import Daemon, command
from support.data import image_file, write_datums, write_folder
from support.prototxt import layer, write_net

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
KEY = "a" * 52
PIXELS = np.arange(8 * 3 * 4 * 4).reshape(8, 3, 4, 4).astype(np.uint8)
SHAPES = {
    "imagenet": {"train": [(3, 224, 224), ()], "val": [(3, 224, 224), ()]},
    "disks": {name: [(3, 4, 4), ()] for name in ("all", "weighted", "ready")},
    "segmentation": {"train": [(3, 512, 512), (1, 512, 512)]},
    "python": {"waves": [(256,), ()], "negatives": [(3, 128, 128), ()]},
    "shared": {"train": [(3, 4, 4), ()]},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for name in ("imagenet/train", "imagenet/val", "photos"):
        write_folder(folder / name, 4)
    for name in ("disk0", "disk1", "."):
        (folder / name).mkdir(exist_ok=True)
        write_datums(folder / name / "train_lmdb", PIXELS, range(8))
    write_folder(folder / "voc/images", 4, classes=0, size=(40, 30))
    (folder / "voc/masks").mkdir()
    for number in range(4):
        mask = image_file(np.full((30, 40), number, np.uint8), "png")
        (folder / f"voc/masks/{number:06d}.png").write_bytes(mask)
    return folder


@pytest.mark.parametrize("example", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.stem)
def test_each_example_is_served(example, data, tmp_path):
    assert set(load_config([str(example)], {}).datasets) == set(SHAPES[example.stem])
    shutil.copy(ROOT / "configs/waves.py", tmp_path)
    config = tmp_path / example.name
    config.write_text(example.read_text().replace('"/data/', f'"{data}/'))
    # Flags replace the file's endpoints, port and group.
    with Daemon(config, "--http=0", f"--group={os.getgid()}", "--workers=1", tcp=True) as daemon:
        assert ("@" in daemon.tcp) == (example.stem == "shared")
        for name, shapes in SHAPES[example.stem].items():
            with daemon.loader(name, batch_size=2, server=daemon.tcp) as loader:
                assert [column.shape[1:] for column in next(iter(loader))] == shapes


def test_a_caffe_net_is_served_as_train_and_test(data, tmp_path):
    source = data / "train_lmdb"
    net = write_net(
        tmp_path,
        layer(source, "scale: 0.5", "batch_size: 3", rules="include { phase: TRAIN }"),
        layer(source, "mean_value: 1", "batch_size: 2", rules="include { phase: TEST }"),
        name="train_val.prototxt",
    )
    with Daemon(net.name, cwd=tmp_path) as daemon:
        assert list(daemon.status()["datasets"]) == ["train", "test"]
        for name, expected in (("train", PIXELS[:3] * 0.5), ("test", PIXELS[:2] - 1.0)):
            with daemon.loader(name) as loader:
                batch = next(iter(loader))
            np.testing.assert_array_equal(batch.data, expected)
            assert batch.label.tolist() == list(range(len(expected)))


def loaded(folder, text, encoding="utf-8", **flags):
    (folder / "c.toml").write_bytes(f'{text}\n[datasets.a]\npath = "é"\n'.encode(encoding))
    return load_config([str(folder / "c.toml")], flags)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wrokers = 2", "did you mean 'workers'"),
        ("[dataset.b]", "did you mean 'datasets'"),
        ('[datasets.b]\npth = "x"', "did you mean 'path'"),
        ('[datasets.b]\npath = "x"\ntransforms = [{ name = "Resise" }]', "did you mean 'Resize'"),
        ('[datasets.b]\npath = "x"\nhttp = 1', "move it above"),
        ("[allow]\nworkers = 2", "move it above"),
        ('[allow]\nbob = "abc"', "allow 'bob': a public key is the 52"),
        (f'[allow]\nbob = "{KEY}"\neve = "{KEY}"', "the same key"),
        (f'allow = ["{KEY}"]', 'NAME = "KEY"'),
        ('group = "staff"', "default one is in a private folder"),
        (f'listen = "tcp://{KEY}@127.0.0.1:5"', "only clients put the key"),
        ("http = 70000", "must be a port"),
        ("http = true", "must be a port"),
        ('insecure = "no"', "`insecure` is 'no'"),
        ('workers = "4"', "without quotes"),
        ("workers =\xa04", "no-break space"),
        ("\nmemory = 8GB", "in 'memory = 8GB'. Text needs straight quotes"),
        ("task_timeout = nan", "`task_timeout` is nan"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        loaded(tmp_path, text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_flags_override_a_file_but_keys_add_up(tmp_path, encoding):
    text = f'workers = 2\r\nhttp = "*:80"\r\nmemory = "2GiB"\r\n[allow]\r\nbob = "{KEY}"'
    config = loaded(tmp_path, text, encoding, workers=3, allow={"eve": "b" + KEY[1:]})
    assert (config.settings.workers, config.settings.memory) == (3, 2 << 30)
    assert config.http == ("0.0.0.0", 80)
    assert list(config.access.allow.values()) == ["bob", "eve"]
    assert config.datasets["a"].path == str(tmp_path / "é")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere file names are always UTF-8")
def test_a_locale_that_cannot_spell_a_path_is_named(tmp_path):
    loaded(tmp_path, "")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = command("serve", tmp_path / "c.toml", env={**os.environ, **locale})
    assert result.returncode == 2
    assert "Set PYTHONUTF8=1" in result.stderr


def test_the_manual_has_every_key():
    manual = (ROOT / "docs/operations.md").read_text()
    assert [key for key in _File.model_fields if f"| `{key}` |" not in manual] == []
