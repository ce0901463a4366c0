import numpy as np
import pytest

from dataserver_client.common import normalize
from dataserver_client.common.checks import byte_count, byte_text, check_int, choice
from dataserver_client.errors import UsageError
from dataserver_client.transforms import Normalize


def test_a_numpy_integer_becomes_a_plain_one():
    assert repr(check_int("size", np.int32(9), 1, 9)) == "9"


@pytest.mark.parametrize("value", [0, 10, True, np.True_, 2.0, "2", None, np.ones(2, int)])
def test_anything_else_is_no_whole_number(value):
    with pytest.raises(UsageError, match="size must be a whole number from 1 to 9"):
        check_int("size", value, 1, 9)


@pytest.mark.parametrize("value", [1, "True", None, np.ones(2)])
def test_a_choice_must_be_of_the_right_type(value):
    assert choice("shuffle", True, (False, True, "blocks")) is True
    with pytest.raises(UsageError, match="False, True, blocks"):
        choice("shuffle", value, (False, True, "blocks"))


def test_a_misspelt_choice_gets_a_suggestion():
    with pytest.raises(UsageError, match="did you mean 'blocks'"):
        choice("shuffle", "block", (False, True, "blocks"))


@pytest.mark.parametrize(
    ("value", "count"),
    [
        (0, 0),
        (2e9, 2 * 10**9),
        ("8GB", 8 * 10**9),
        (" 512 MiB", 1 << 29),
        (".5k", 500),
        ("4.1g", 41 * 10**8),
    ],
)
def test_sizes(value, count):
    assert byte_count("cache", value) == count


@pytest.mark.parametrize("value", [-1, True, None, "", "GB", "8 XB", "1,5GB", float("inf")])
def test_bad_sizes(value):
    with pytest.raises(UsageError, match="cache must be"):
        byte_count("cache", value)


def test_sizes_as_text():
    texts = [byte_text(count) for count in (0, 999, 999_600, 1.234e9, 5e12)]
    assert texts == ["0 B", "999 B", "1 MB", "1.23 GB", "5 TB"]


def test_normalize_needs_a_value_for_each_channel():
    with pytest.raises(UsageError, match=r"3 means .* 1 channels"):
        normalize.table(Normalize((0, 0, 0)), 1)


def test_bfloat16_rounds_to_even_and_keeps_nan():
    bits = np.array([[0x3F808000], [0x3F818000], [0x3F808001], [0x7FFFFFFF]], np.uint32)
    rounded = normalize.normalized(bits.view(np.float32), Normalize(dtype="bfloat16"))
    assert rounded.ravel().tolist() == [0x3F80, 0x3F82, 0x3F81, 0x7FC0]
