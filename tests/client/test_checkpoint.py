import json

import numpy as np
import pytest

from dataserver_client import checkpoint
from dataserver_client.errors import DataChangedError, UsageError
from dataserver_client.sampling.base import SamplerState

ORDER = {"shuffle": True, "records": "10 from 0 by 1"}
# As the first release wrote it. Every later one must read it.
FIRST = json.loads(
    '{"version": 1, "epoch": 3, "offset": 4, "carry": 2, "seed": -5, "fingerprint": "abc",'
    ' "order": {"shuffle": true, "records": "10 from 0 by 1"}}'
)


def test_the_first_releases_form_is_written_and_read():
    assert checkpoint.save(SamplerState(3, 4, 2), -5, "abc", ORDER) == FIRST
    assert checkpoint.read(FIRST | {"unknown": 1}) == (SamplerState(3, 4, 2), -5)
    checkpoint.verify(FIRST, "train", "abc", ORDER)


@pytest.mark.parametrize(
    "saved",
    [
        None,
        [],
        {"epoch": 1},
        *(FIRST | {"offset": value} for value in (-1, 1.5, "4", None, 2**70)),
        FIRST | {"epoch": 2**60},
        FIRST | {"version": "1"},
    ],
)
def test_anything_else_is_refused(saved):
    with pytest.raises(UsageError):
        checkpoint.read(saved)


def test_a_later_version_says_to_upgrade():
    with pytest.raises(UsageError, match="Upgrade"):
        checkpoint.read({"version": 2})


def test_changed_data_says_so():
    with pytest.raises(DataChangedError, match=r"train has changed.*set_epoch\(3\)"):
        checkpoint.verify(FIRST, "train", "abd", ORDER)


@pytest.mark.parametrize("order", [ORDER | {"shuffle": "blocks"}, {"records": ORDER["records"]}])
def test_another_order_names_the_setting(order):
    with pytest.raises(UsageError, match="shuffle=True"):
        checkpoint.verify(FIRST, "train", "abc", order)


@pytest.mark.parametrize("records", [range(1), range(5, 6, 3), range(2, 9, 3), range(8, -1, -4)])
def test_a_digest_is_the_same_for_a_range_and_its_numbers(records):
    assert checkpoint.digest(records) == checkpoint.digest(np.array(records))


def test_other_records_have_other_digests():
    lists = [[0], [1], [0, 0], [0, 1], [1, 0], [0, 2], [0, 1, 2], [0, 1, 3], [0, 2, 1]]
    assert len({checkpoint.digest(np.array(records)) for records in lists}) == len(lists)
