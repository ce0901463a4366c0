import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataserver.datasets.prototxt import datasets_of, is_prototxt
from dataserver.datasets.prototxt.layer import read_layer
from dataserver_client.errors import DataServerError, DatasetError, UsageError
from dataserver_client.spec import DatasetSpec
from support.data import write_datums, write_entries
from support.nets import tops_of
from support.prototxt import layer, write_net
from support.reading import opened

TRAIN, TEST = "include { phase: TRAIN }", "include { phase: TEST }"
V1 = """layers {{ name: "in" type: {} top: "x" top: "y"
  data_param {{ source: "db" batch_size: 2 scale: 0.5 }}
  transform_param {{ scale: 9 mean_value: 1 }} }}"""


def write_db(path, value=7):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_datums(path, np.full((2, 1, 2, 2), value, np.uint8), [3, 4])


def chosen(net, **settings):
    found = read_layer(net, DatasetSpec(net, **settings))
    return found.source, found.phase


@pytest.mark.parametrize("kind", ["DATA", "5"])
def test_v1_moves_old_settings_over_the_new(tmp_path, kind):
    write_db(tmp_path / "db")
    tops = tops_of(write_net(tmp_path, V1.format(kind)))
    assert np.unique(tops["x"]).tolist() == [3]
    assert tops["y"].tolist() == [3, 4]


def test_what_v2_ignores_is_noted(tmp_path):
    write_db(tmp_path / "db")
    own = "batch_size: 2 scale: 0.5 rand_skip: 1"
    other = 'layer { name: "extra" type: "Python" top: "more" }'
    net = write_net(tmp_path, layer("db", "force_color: true", own, tops=["only"]), other)
    assert {name: top.tolist() for name, top in tops_of(net).items()} == {
        "only": [[[[7, 7], [7, 7]]]] * 2
    }
    with opened(net) as dataset:
        firsts = [note.split(" is ")[0] for note in dataset.facts["notes"]]
    assert firsts == [
        "scale outside transform_param",
        "rand_skip",
        "the Python layer 'extra' on line 9",
        "force_color",
    ]


def test_only_training_is_sharded(tmp_path):
    write_db(tmp_path / "db")
    net = write_net(tmp_path, layer(rules=TRAIN), layer(own="batch_size: 9", rules=TEST))
    with opened(net, phase="train") as train, opened(net, phase="test") as test:
        assert train.defaults == {"batch_size": 4, "last": "wrap", "shuffle": False}
        assert test.defaults == {**train.defaults, "batch_size": 9, "sharding": "never"}


@pytest.mark.parametrize(
    ("rules", "phase", "names"),
    [
        ("", "test", ["train", "test"]),
        (TRAIN, "train", ["train"]),
        ("include { phase: 0 }", "train", ["train"]),
        ("exclude { phase: TEST }", "train", ["train"]),
        ("phase: TRAIN", "train", ["train", "test"]),
        ('include { phase: TRAIN stage: ["a", "b"] }', "train", ["train-a-b"]),
    ],
)
def test_a_lone_layer_needs_no_phase(tmp_path, rules, phase, names):
    net = write_net(tmp_path, layer(rules=rules))
    assert chosen(net) == ("db", phase)
    assert list(datasets_of(net)) == names


def test_stages_and_levels(tmp_path):
    net = write_net(
        tmp_path,
        layer("t", rules=TRAIN),
        layer("high", rules="include { min_level: 1 }"),
        layer("plain", rules='include { phase: TEST not_stage: "val" }'),
        layer("val", rules='include { phase: TEST stage: "val" max_level: 0 }'),
    )
    specs = datasets_of(net)
    assert {name: read_layer(net, spec).source for name, spec in specs.items()} == {
        "train": "t",
        "test": "plain",
        "test-val": "val",
    }
    with pytest.raises(UsageError, match=r"phase='train'; or phase='test'; or .*stage='val'"):
        chosen(net)
    with pytest.raises(UsageError, match="did you mean 'val'"):
        chosen(net, phase="test", stage="vall")
    net.write_text("state { level: 1 }\n" + net.read_text())
    assert chosen(net, phase="test", stage="val") == ("high", "test")


def test_a_solver_gives_its_nets_and_states(tmp_path):
    staged = layer("a", rules='include { stage: "a" }') + layer("b", rules='exclude { stage: "a" }')
    text = f'train_net_param {{ {layer("t")} }} test_state {{ stage: "a" }}'
    net = write_net(tmp_path, text, f"test_net_param {{ {staged} }}")
    assert chosen(net, phase="train") == ("t", "train")
    assert chosen(net, phase="test") == ("a", "test")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_every_spelling_of_the_text_format(tmp_path, encoding, end):
    text = """# layer { é
    layer: < type: 'Da' "ta", top: ["a#b"]; # }
      transform_param: { mirror: t scale: 25e-2f crop_size: 0x10 mean_value: [] }
      data_param { source: "\\303\\xa9\\"é" batch_size: 010 } >
    layer { type: "Fork" bottom: "a#b" any { thing: -inf } }"""
    net = tmp_path / "net.txt"
    net.write_bytes(text.replace("\n", end).encode(encoding))
    assert is_prototxt(net)
    found = read_layer(net, DatasetSpec(net))
    assert (found.source, found.tops, found.batch_size) == ('é"é', ("a#b",), 8)
    settings = found.transformer
    assert (settings.mirror, settings.scale, settings.crop_size) == (True, 0.25, 16)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (layer(transform="miror: true"), "line 6 of .*did you mean 'mirror'"),
        (layer(transform="resize_param { }"), "unknown transform_param setting 'resize_param'"),
        (layer(rules="inclde { phase: TEST }"), "did you mean 'include'"),
        (layer(rules="include { phase: train }"), "TRAIN or TEST, not train"),
        (layer(rules=TRAIN + " exclude { phase: TEST }"), "not both"),
        (layer(transform="scale: 1 scale: 2"), "more than once"),
        (layer(transform="scale: 0,5"), "line 6 of .*found '5'"),
        (layer(transform='scale: "2"'), "without quotes"),
        (layer(transform="scale: 1e99"), "finite number"),
        (layer(transform="mirror: yes"), "true or false"),
        (layer(transform="crop_size: -1"), "at least 0"),
        (layer(transform='mean_file: "m" mean_value: 1'), "exclude each other"),
        (layer(transform="force_color: true force_gray: true"), "exclude each other"),
        (layer(transform="", kind="HDF5Data"), "takes no transform_param"),
        (layer(own=""), "no batch_size"),
        (layer(own="batch_size: 0"), "at least 1"),
        (layer(""), "no source"),
        (layer(tops="abc"), "two tops at most"),
        (layer(tops="aa"), "name of its own"),
        (layer()[:-2], "line 1 of .*never closed"),
        (layer() + "}", "line 9 of .*found '}'"),
        ("a {" * 5000, "nested too deeply"),
        (layer() + layer(), "line 1 and .* line 9, but a dataset is one layer"),
        (layer() + V1.format("DATA"), "mixed"),
        (V1.format("WINDOW_DATA"), "the WINDOW_DATA layer"),
        ('layers { layer { type: "data" } }', "V0 syntax"),
        ('layer { type: "Input" top: "x" }', "the Input layer"),
        ('input: "x" layer { type: "ReLU" bottom: "x" }', "no data layer"),
        ("# layer { }", "is empty"),
        ('net: "train_val.prototxt"', "solver whose net is in 'train_val.prototxt'"),
    ],
    ids=lambda value: value[-24:],
)
def test_refusals_name_the_cause(tmp_path, text, reason):
    with pytest.raises(DatasetError, match=reason):
        tops_of(write_net(tmp_path, text), phase="test")


@given(st.data())
def test_damaged_text_raises_only_our_errors(tmp_path, data):
    text = layer("db", "mean_value: [1, 2] crop_size: 3", rules='include { stage: "a" }').encode()
    at = data.draw(st.integers(0, len(text)))
    put = data.draw(st.binary(max_size=2) | st.text("{}[]:\"'\\09x-.", max_size=3).map(str.encode))
    (tmp_path / "net").write_bytes(text[:at] + put + text[at + data.draw(st.integers(0, 9)) :])
    with contextlib.suppress(DataServerError):
        assert chosen(tmp_path / "net")[0]


def test_other_files_are_not_nets(tmp_path):
    for text in ["a.jpg a layer { of snow", '[datasets.a]\npath = "layer {"', "", "a: 1\0 layer {"]:
        assert not is_prototxt(write_net(tmp_path, text, name="file"))
    assert not is_prototxt(tmp_path)
    assert not is_prototxt(tmp_path / "absent.prototxt")


def test_paths_start_at_the_one_folder_that_fits(tmp_path, monkeypatch):
    def value(**settings):
        return tops_of(net, **settings)["data"].max()

    net = write_net(tmp_path / "caffe" / "models" / "a", layer("data\\\\db"))
    with pytest.raises(DatasetError, match="not in the net's folder, any above it or the working"):
        value()
    write_db(tmp_path / "elsewhere" / "data" / "db", 1)
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path / "elsewhere")
        assert value() == 1
        write_db(tmp_path / "caffe" / "data" / "db", 2)
        with pytest.raises(
            DatasetError, match=r"different files from .*caffe and from .*elsewhere"
        ):
            value()
        assert value(root=tmp_path / "elsewhere") == 1
    assert value() == 2
    (net.parent / "data").symlink_to(tmp_path / "caffe" / "data")
    assert value() == 2
    with pytest.raises(DatasetError, match=r"not in .*models;"):
        value(root=net.parents[1])


def test_a_source_must_hold_datums(tmp_path):
    write_entries(tmp_path / "db", [(b"a", b"text")])
    (tmp_path / "plain").mkdir()
    for source in ("db", "plain", "net.prototxt"):
        with pytest.raises(DatasetError, match="not an LMDB or a LevelDB of Caffe Datums"):
            tops_of(write_net(tmp_path, layer(source)))


# For each dataset: the type, batch size, crop, mirror and scale.
MNIST = {"train": ("Data", 64, 0, False, 1 / 256), "test": ("Data", 100, 0, False, 1 / 256)}
HDF5 = dict.fromkeys(["train", "test"], ("HDF5Data", 10, 0, False, 1))
REAL = {
    "v0-imagenet_train": "V0 syntax",
    "v1-hdf5_train_val": HDF5,
    "v1-imagenet_train": dict.fromkeys(["train", "test"], ("Data", 256, 227, True, 1)),
    "v1-lenet_BN_train_valid": dict.fromkeys(["train", "test"], MNIST["test"]),
    "v1-lenet_consolidated_solver": {
        "train": MNIST["train"],
        "test-test-on-test-set": MNIST["test"],
        "test-test-on-train-set": MNIST["test"],
    },
    "v1-lenet_train_test": MNIST,
    "v2-caffenet_train_val": {
        "train": ("Data", 256, 227, True, 1),
        "test": ("Data", 50, 227, False, 1),
    },
    "v2-flickr_style_train_val": {
        "train": ("ImageData", 50, 227, True, 1),
        "test": ("ImageData", 50, 227, False, 1),
    },
    "v2-googlenet_train_val": {
        "train": ("Data", 32, 224, True, 1),
        "test": ("Data", 50, 224, False, 1),
    },
    "v2-hdf5_train_val": HDF5,
    "v2-lenet_train_test": MNIST,
    "v2-mnist_autoencoder": dict.fromkeys(
        ["train", "test-test-on-train", "test-test-on-test"], ("Data", 100, 0, False, 0.0039215684)
    ),
    "v2-mobilenet_ssd_train": "the AnnotatedData layer",
    "v2-pascal_window": "the WindowData layer",
}


@pytest.mark.parametrize("name", REAL)
def test_real_nets(real_data, name):
    net = real_data / "prototxt" / f"{name}.prototxt"
    if isinstance(REAL[name], str):
        with pytest.raises(DatasetError, match=REAL[name]):
            tops_of(net, phase="train")
        return
    layers = {dataset: read_layer(net, spec) for dataset, spec in datasets_of(net).items()}
    assert {
        dataset: (each.type, each.batch_size, how.crop_size, how.mirror, how.scale)
        for dataset, each in layers.items()
        for how in [each.transformer]
    } == REAL[name]


def test_real_net_on_its_real_database(real_data):
    net = real_data / "prototxt" / "v1-lenet_BN_train_valid.prototxt"
    tops = tops_of(net, phase="test", root=real_data / "leveldb")
    assert (tops["data"].shape, tops["data"].max()) == ((10_000, 1, 28, 28), 255 / 256)
    assert tops["label"].sum() == 44434
