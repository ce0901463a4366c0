"""Datasets that are made of others."""

from dataserver.datasets.combine.concatenation import open_mix
from dataserver.datasets.combine.kinds import open_kinds
from dataserver.datasets.combine.zip import open_zip
from dataserver.datasets.context import Format

# `kinds` comes last: a mix hands it to each source, and a zip adds to it.
FORMATS = {
    "mix": Format(None, open_mix, "sources"),
    "zip": Format(None, open_zip, "zip"),
    "kinds": Format(None, open_kinds, "kinds"),
}
