"""Tables in forms that are not read get a message that says how to save them."""

import gzip
import io
import zipfile

import pytest

from dataserver_client.errors import DatasetError
from support.folders import numbered_picture
from support.reading import load


def workbook():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("xl/media/logo.png", numbered_picture(1))
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("labels.xlsx", workbook(), "save it as CSV"),
        ("labels.json", b'[\n  {"image": "a.png", "label": 1}\n]', "save it as JSON Lines"),
        ("labels.csv.gz", gzip.compress(b"a.png,1\n"), "unpack it first"),
    ],
    ids=["spreadsheet", "array", "compressed"],
)
def test_the_way_to_a_table_is_named(tmp_path, name, content, advice):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DatasetError, match=advice):
        load(tmp_path / name)
