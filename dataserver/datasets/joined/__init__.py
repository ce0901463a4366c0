"""Datasets that are made of others."""

from dataserver.datasets.joined.kinds import open_kinds
from dataserver.datasets.joined.mixed import open_mix
from dataserver.datasets.joined.zipped import open_zip
from dataserver.datasets.target import Format

# `kinds` comes last: a mix hands it to each source, and a zip adds to it.
FORMATS = {
    "mix": Format(None, open_mix, "sources"),
    "zip": Format(None, open_zip, "zip"),
    "kinds": Format(None, open_kinds, "kinds"),
}
