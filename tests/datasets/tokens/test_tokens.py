"""Token files give the slices that NumPy takes of them."""

import bz2
import gzip
import lzma

import numpy as np
import pytest

from dataserver_client import DatasetError, UsageError
from support.reading import decode, fingerprint, load, opened
from support.tables import write_llmc, write_megatron

TOKENS = np.random.default_rng(0).integers(0, 65_536, 103).astype(np.uint16)
SEQUENCES = np.split(TOKENS, [5, 5, 12, 60])


def windows(tokens, window, stride):
    return np.lib.stride_tricks.sliding_window_view(tokens, window)[::stride]


@pytest.mark.parametrize(
    ("window", "stride"), [(9, 8), (10, None), (4, 11), (103, 1), (1, 1 << 62)]
)
def test_windows_of_every_layout(tmp_path, window, stride):
    TOKENS.tofile(tmp_path / "bare")
    np.save(tmp_path / "array.npy", TOKENS.astype(np.int32))
    for path, dtype, settings in [
        (tmp_path / "bare", "uint16", {"dtype": np.uint16}),
        (tmp_path / "array.npy", "int32", {}),
        (write_llmc(tmp_path / "two.bin", TOKENS), "uint16", {"dtype": "uint16"}),
        (write_llmc(tmp_path / "four.bin", TOKENS.astype(np.uint32)), "uint32", {}),
        (write_megatron(tmp_path / "text", SEQUENCES, "int32"), "int32", {}),
    ]:
        found = load(path, window=window, stride=stride, **settings)["tokens"]
        expected = windows(TOKENS, window, stride or window).astype(dtype)
        np.testing.assert_array_equal(found, expected, strict=True)


def test_windows_stay_within_their_files_and_splits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for number, tokens in enumerate(SEQUENCES):
        write_llmc(folder / f"web_train_{number}.bin", tokens)
    write_llmc(folder / "web_val_0.bin", TOKENS)
    expected = np.concatenate([windows(x, 7, 6) for x in SEQUENCES if len(x) >= 7])
    for path, settings in [(folder, {"split": "train"}), (folder / "*train*", {})]:
        found = load(path, window=7, stride=6, select={"ids": "tokens"}, **settings)
        np.testing.assert_array_equal(found["ids"], expected)
        assert found["key"][:3] == [
            "web_train_2.bin[0]",
            *(f"web_train_3.bin[{n}]" for n in (0, 1)),
        ]
    with pytest.raises(UsageError, match="Choose one"):
        load(folder, window=7)


def test_megatrons_sequences_by_any_of_its_names(tmp_path):
    write_megatron(tmp_path / "text", SEQUENCES)
    for name in ("text", "text.bin", "text.idx", "text.*", "*.bin", "."):
        with opened(tmp_path / name) as dataset:
            assert [x.tolist() for x in decode(dataset)["tokens"]] == [
                x.tolist() for x in SEQUENCES
            ]
            assert dataset.lengths("tokens").tolist() == [5, 0, 7, 48, 43]
    before = fingerprint(tmp_path / "text")
    other = write_megatron(tmp_path / "other", np.split(TOKENS, [50]))
    other.with_suffix(".idx").replace(tmp_path / "text.idx")
    assert len(load(tmp_path / "text")["tokens"]) == 2 and fingerprint(tmp_path / "text") != before


def test_a_huge_file_needs_no_index_of_its_windows(tmp_path):
    with (tmp_path / "train.bin").open("wb") as file:
        file.seek(1 << 36)
        file.write(TOKENS.tobytes())
    with opened(tmp_path / "train.bin", dtype="uint16", window=103, stride=1) as dataset:
        assert dataset.length == (1 << 35) + 1
        np.testing.assert_array_equal(decode(dataset, [1 << 35])["tokens"][0], TOKENS)


def test_settings_that_change_the_records_change_the_fingerprint(tmp_path):
    TOKENS.tofile(path := tmp_path / "train.bin")
    cases = [("uint16", 4, 4), ("int16", 4, 4), ("uint16", 5, 4), ("uint16", 4, 3)]
    found = [fingerprint(path, dtype=a, window=b, stride=c) for a, b, c in cases]
    assert len(set(found)) == 4 and found[0] == fingerprint(path, dtype="uint16", window=4)


def test_mistakes_are_named(tmp_path):
    TOKENS.tofile(bare := tmp_path / "bare.bin")
    headed = write_llmc(tmp_path / "headed.bin", TOKENS)
    wide = write_llmc(tmp_path / "wide.bin", TOKENS.astype(np.uint32))
    for path, settings, error, words in [
        (bare, {}, UsageError, 'dtype="uint16"'),
        (bare, {"window": 4}, UsageError, 'dtype="uint16"'),
        (bare, {"dtype": "uint16"}, UsageError, "window=1025"),
        (bare, {"dtype": "float16", "window": 4}, UsageError, "integer type"),
        (bare, {"dtype": "uint16", "stride": 4}, UsageError, "stride applies only"),
        (bare, {"dtype": "uint16", "window": 0}, UsageError, "window"),
        (bare, {"dtype": "uint16", "window": 104}, UsageError, "more than 103"),
        (bare, {"dtype": "uint32", "window": 4}, DatasetError, "not a whole number"),
        (headed, {"dtype": "uint32", "window": 4}, UsageError, "says that it holds uint16"),
        (f"{headed}::{wide}", {"window": 4}, DatasetError, "wide.bin is uint32"),
    ]:
        with pytest.raises(error, match=words):
            load(path, **settings)


@pytest.mark.parametrize("name", ["headed.bin", "text.bin", "text.idx"])
@pytest.mark.parametrize("cut", [2, 60])
def test_a_cut_file_is_refused(tmp_path, name, cut):
    write_llmc(tmp_path / "headed.bin", TOKENS), write_megatron(tmp_path / "text", SEQUENCES)
    path = tmp_path / name
    path.write_bytes(path.read_bytes()[:-cut])
    with pytest.raises(DatasetError, match=f"{name} is cut short"):
        load(path, window=4)


def test_real_files(real_data):
    root = real_data / "modern/tokens"
    found = load(root / "nanogpt-char/val.bin", dtype="uint16", window=60)["tokens"]
    assert found.size == 111_540 and found.sum() == 4_011_099
    sequences = load(root / "megatron")["tokens"]
    assert len(sequences) == 1000 and sum(map(len, sequences)) == 7600
    assert sequences[0].tolist() == [128000, 1820, 4062, 14198, 39935, 35308, 927, 128001]


@pytest.mark.parametrize(
    "compress", [gzip.compress, bz2.compress, lzma.compress, b"\x28\xb5\x2f\xfd".__add__]
)
def test_compressed_bytes_are_never_served_as_tokens(tmp_path, compress):
    content = compress(TOKENS.tobytes())
    (tmp_path / "train.bin.z").write_bytes(content + bytes(len(content) % 2))
    with pytest.raises(DatasetError, match=r"train\.bin\.z is compressed"):
        load(tmp_path / "train.bin.z", dtype="uint16", window=4)


@pytest.mark.parametrize("vocabulary", [65, 50_257])
@pytest.mark.parametrize("stored", ["uint16", "uint32"])
@pytest.mark.parametrize("asked", ["uint16", "uint32"])
def test_a_dtype_of_the_wrong_width_is_warned_of(tmp_path, vocabulary, stored, asked):
    np.random.default_rng(0).integers(0, vocabulary, 2000).astype(stored).tofile(tmp_path / "a.bin")
    with opened(tmp_path / "a.bin", dtype=asked, window=4) as dataset:
        warnings = dataset.facts.get("warnings", [])
    assert [f"looks like {stored}" in x for x in warnings] == [True] * (stored != asked)


def test_a_folder_of_bare_files_with_another_suffix_needs_a_pattern(tmp_path):
    TOKENS.tofile(tmp_path / "part-0.npy")
    with pytest.raises(DatasetError, match=r"by a pattern, such as .*/\*\.npy"):
        load(tmp_path, dtype="uint16", window=103)
    assert load(tmp_path / "*.npy", dtype="uint16", window=103)["tokens"].shape == (1, 103)
