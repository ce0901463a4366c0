import numpy as np
import pytest

from dataserver.codecs.images import all_pixels
from dataserver_client.errors import BadRecordError, DatasetError, UsageError
from support.arrays import assert_same, noise, with_palette, write_hdf5, write_pictures
from support.data import write_datums
from support.reading import decode, fingerprint, load, opened


def flat(value, dtype="uint8", channels=()):
    return np.full((4, 6, *channels), value, dtype)


def folders(tmp_path, images, masks):
    """The n-th name of each holds the value n."""
    return {
        "image": write_pictures(tmp_path / "i", {x: flat(n) for n, x in enumerate(images)}),
        "mask": write_pictures(
            tmp_path / "m", {x: with_palette(flat(n)) for n, x in enumerate(masks)}
        ),
    }


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        (["a.bmp", "b.bmp"], ["a.png", "b.png"]),
        (["1.png", "10.png", "2.png"], ["1_mask.png", "10_mask.png", "2_mask.png"]),
        (["im_07.png", "im_08.png"], ["gt07x4.png", "gt08x4.png"]),
        (["cat/z.png", "dog/a.png"], ["z.png", "a.png"]),
        (["cat/1_rgb.png", "dog/1_rgb.png"], ["cat/1_gt.png", "dog/1_gt.png"]),
    ],
)
def test_images_meet_their_masks_by_name(tmp_path, images, masks):
    with opened(None, zip=folders(tmp_path, images, masks)) as dataset:
        assert [(f.name, f.kind) for f in dataset.schema] == [("image",) * 2, ("mask",) * 2]
        columns = decode(dataset)
        for number, (image, mask) in enumerate(zip(*columns.values(), strict=True)):
            assert_same(image, flat(number, channels=[3]))
            assert_same(all_pixels(mask), flat(number, channels=[1]))
        assert dataset.keys(np.arange(len(images))) == images
        assert len(dataset.only(["mask"]).reads(np.arange(1))) == 1


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        (["a.png", "b.png"], ["a.png", "c.png"]),
        (["001.png", "002.png"], ["011.png", "012.png"]),
        (["0.png", "1.png"], ["1.png", "2.png"]),
        (["10.png", "20.png"], ["11.png", "21.png"]),
    ],
)
def test_names_that_do_not_correspond(tmp_path, images, masks):
    parts = folders(tmp_path, images, masks)
    with pytest.raises(DatasetError, match=r"in zip\.mask .* has no partner.*pair_by"):
        load(None, zip=parts)
    assert load(None, zip=parts, pair_by="order")["key"] == images


def test_zip_refusals(tmp_path):
    parts = folders(tmp_path, ["a.png", "b.png", "c.png"], ["a.png", "c.png"])
    with pytest.raises(DatasetError, match=r"has 3 records .* has 2; 'b\.png' has no partner"):
        load(None, zip=parts)
    with pytest.raises(UsageError, match="both have a field 'image'"):
        load(None, zip=[parts["image"]] * 2)
    with pytest.raises(DatasetError, match=r"in zip\.mask: .* does not exist"):
        load(None, zip={**parts, "mask": tmp_path / "nothing"})
    with pytest.raises(UsageError, match="`exif_orientation` does not apply to a zip"):
        load(None, zip=parts, exif_orientation=True)
    with pytest.raises(UsageError, match="not clear which is 'z'"):
        load(None, zip={"z": {"arrays": {"x": [1], "y": [2]}}})


def test_rows_of_arrays_pair_by_order(tmp_path):
    frames = noise((6, 30))
    path = write_hdf5(tmp_path / "x", {"x": frames}, chunks=(3, 30), compression="gzip")
    database = write_datums(tmp_path / "db", noise((6, 1, 2, 2), "uint8"), range(6))
    with opened(None, zip={"weight": np.arange(6.0), "label": database, "f": path}) as dataset:
        columns = decode(dataset, [5, 1])
        assert (columns["weight"].tolist(), columns["label"].tolist()) == ([5, 1], [5, 1])
        assert_same(columns["f"], frames[[5, 1]])
        assert dataset.keys(np.array([5])) == ["00000005"]
        assert dataset.chunks(np.arange(6)).tolist() == [0, 0, 0, 3, 3, 3]


def test_masks_of_one_field_have_one_type(tmp_path):
    masks = {"a.png": flat(3), "b.png": flat(300, "uint16"), "c.png": flat(1, channels=[3])}
    with opened(write_pictures(tmp_path, masks), kinds={"image": "mask"}) as dataset:
        first, second, third = decode(dataset)["image"]
        assert_same(all_pixels(first), flat(3, "uint16", [1]))
        assert_same(all_pixels(second), flat(300, "uint16", [1]))
        with pytest.raises(BadRecordError, match="3 channel"):
            all_pixels(third)
        assert dataset.fingerprint != fingerprint(tmp_path)


@pytest.mark.parametrize(
    ("shape", "channels", "axes"),
    [((3, 8, 9), None, (0, 2, 3, 1)), ((8, 9, 1), None, None), ((3, 8, 3), "last", None)],
)
def test_arrays_as_images(shape, channels, axes):
    values = noise((5, *shape))
    with opened(None, arrays={"x": values}, kinds={"x": "image"}, channels=channels) as dataset:
        expected = values.transpose(axes) if axes else values
        assert_same(decode(dataset)["x"], expected)
        assert dataset.schema[0].shape == expected.shape[1:]


@pytest.mark.parametrize(
    ("values", "kinds", "reason"),
    [
        (noise((2, 3, 8, 3)), {"x": "image"}, "where its channels are"),
        (noise((2, 8)), {"x": "mask"}, "a height, a width"),
        (noise((2, 8, 8), "c8"), {"x": "image"}, "real numbers"),
        (noise((2, 8, 8)), {"xx": "image"}, "did you mean 'x'"),
    ],
)
def test_wrong_kinds(values, kinds, reason):
    with pytest.raises(UsageError, match=reason):
        load(None, arrays={"x": values}, kinds=kinds)


def test_raw_datums_as_arrays(tmp_path):
    values = noise((3, 7, 1, 2))
    assert_same(
        load(write_datums(tmp_path, values, range(3)), kinds={"image": "array"})["image"], values
    )


def test_concat_agrees_on_colour_and_form(tmp_path):
    rgb = noise((8, 4, 6, 3), "uint8")
    rgb[6:] = rgb[6:, ..., :1]
    planes = rgb.transpose(0, 3, 1, 2)
    sources = [
        write_datums(tmp_path / "bgr", planes[:2, ::-1], [0, 1]),
        write_datums(tmp_path / "png", planes[2:4], [2, 3], encode="png"),
        {"path": write_datums(tmp_path / "rgb", planes[4:6], [4, 5]), "stored_color": "rgb"},
        write_datums(tmp_path / "gray", planes[6:, :1], [6, 7]),
    ]
    with opened(None, sources=sources) as dataset:
        assert (dataset.part_lengths, dataset.schema[0].color) == ((2, 2, 2, 2), "rgb")
        assert dataset.compressed and not dataset.defaults
        for records in ([7, 2, 0, 5, 3, 0], [6, 1, 4], [1]):
            columns = decode(dataset, records)
            assert_same(np.array(columns["image"]), rgb[records])
            assert columns["label"].tolist() == records
        assert dataset.keys(np.array([3, 0])) == ["00000001", "00000000"]
        # An idle source gets no read at all, so a stalled disk holds up no other.
        assert [read.source.path.name for read in dataset.reads(np.array([4, 5]))] == ["rgb"]


def test_mixes_and_zips_nest(tmp_path):
    values = noise((12, 40))
    paths = [
        write_hdf5(tmp_path / str(n), {"x": part, "y": part}, chunks=(2, 40), shuffle=True)
        for n, part in enumerate(np.split(values, 3))
    ]
    mix = {"sources": [{"sources": paths[:2]}, paths[2]], "select": ["x"]}
    with opened(None, zip={"a": mix, "n": np.arange(12), "b": mix}) as dataset:
        for records in ([11, 0, 5, 1], [5], [9, 4]):
            columns = decode(dataset, records)
            assert columns["n"].tolist() == records
            assert_same(columns["a"], values[records])
            assert_same(columns["b"], values[records])
        assert np.unique(dataset.chunks(np.arange(12)), return_counts=True)[1].tolist() == [2] * 6
        assert len(dataset.only(["n"]).reads(np.arange(12))) == 1


def arrays(**values):
    return {"arrays": values}


def test_the_mix_is_left_to_the_schedule():
    sources = [arrays(x=np.uint8([1, 2]), s=["a", "b"]), arrays(s=["c"], x=np.int32([-3]))]
    with opened(None, sources=sources, weights=[3, 1]) as dataset:
        assert dataset.defaults == {"mix": "weighted", "weights": [3, 1]}
        assert_same(decode(dataset, [1])["x"], np.int32([2]))
        assert decode(dataset, [2, 0])["s"] == ["c", "a"]
        assert dataset.fingerprint != fingerprint(None, sources=sources, weights=[1, 3])
    with opened(None, sources=sources, mix="ready") as dataset:
        assert dataset.defaults == {"mix": "ready"}
    with pytest.raises(UsageError, match="only for the outermost"):
        load(None, sources=[{"sources": sources, "mix": "ready"}])


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (arrays(y=[1]), "has the fields"),
        (arrays(x=[[1, 2]]), "cannot share a batch"),
        (arrays(x=["a"]), "cannot share a batch"),
        (arrays(x=[0.5]), "cannot share a batch"),
    ],
)
def test_sources_that_do_not_fit(other, reason):
    with pytest.raises(DatasetError, match=reason):
        load(None, sources=[arrays(x=[1]), other])


def test_folders_must_number_their_classes_alike(tmp_path):
    one = write_pictures(tmp_path / "1", {"cat/a.png": flat(0), "dog/a.png": flat(0)})
    other = write_pictures(tmp_path / "2", {"dog/a.png": flat(0)})
    with pytest.raises(DatasetError, match=r"label 0 is the class 'cat' .* but 'dog'"):
        load(None, sources=[one, other])
    (other / "cat").mkdir()
    assert load(None, sources=[one, other])["label"].tolist() == [0, 1, 1]
