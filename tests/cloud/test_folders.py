"""A folder in a bucket has the fields and the warnings that it has on a disk."""

from support.folders import served, silence, write_tree
from support.reading import fingerprint


def test_captions_metadata_splits_and_patterns(bucket):
    files = {"x/a.png": 1, "x/a.txt": "A", "x/a.dcm": "", "y/b.jpg": 2, "y/b.txt": "B"}
    files["metadata.csv"] = "file_name,age\ny/b.jpg,5\nx/a.png,4\n"
    write_tree(bucket / "set/data/train", files)
    write_tree(bucket / "set/data/test", {"c.png": 3})
    expected = {"image": [1, 2], "label": [0, 1], "text": ["A", "B"], "age": [4, 5]}
    columns, (warning,) = served("s3://data/set", list(expected), split="train")
    assert columns == expected and "1 DICOM" in warning
    assert "not served" in served("s3://data/set/data/train")[1][-1]
    pattern = "set/data/train/**/*.jpg"
    columns, _ = served(f"s3://data/{pattern}", list(expected))
    assert columns == {name: values[1:] for name, values in expected.items()}
    assert fingerprint(f"s3://data/{pattern}") == fingerprint(bucket / pattern)
    write_tree(bucket / "set/data/train", {"metadata.csv": files["metadata.csv"].replace("5", "6")})
    assert served("s3://data/set/data/train", ["age"])[0] == {"age": [4, 6]}


def test_audio_and_other_annotations(bucket):
    write_tree(bucket, {"sounds/no/a.wav": silence(3), "sounds/yes/a.wav": silence(4)})
    expected = {"audio_length": [3, 4], "label": [0, 1]}
    assert served("s3://data/sounds", list(expected)) == (expected, [])
    write_tree(bucket, {"boxes/images/a.png": 1, "boxes/labels/a.txt": "0 0.5 0.5 0.1 0.1"})
    (warning,) = served("s3://data/boxes")[1]
    assert "YOLO" in warning and "copy or mount" in warning
