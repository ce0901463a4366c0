"""Key-value databases that other tools than Caffe write: one file a layout."""

from dataserver.datasets.layouts import raw
from dataserver.datasets.target import Format

FORMATS = {
    "raw": Format(None, raw.open_raw),
}
