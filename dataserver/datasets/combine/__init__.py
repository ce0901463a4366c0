"""Datasets that are made of others."""

from dataserver.datasets.combine.concatenation import open_mix
from dataserver.datasets.combine.kinds import open_kinds
from dataserver.datasets.combine.zip import open_zip
from dataserver.datasets.context import Format

_ZIP_SETTINGS = ("zip", "pair_by", "kinds", "channels", "readers")
_ZIP_REFUSAL = "a zip; give it to the part that it is meant for"

# `kinds` comes last, because a mix passes it to each source and a zip adds to it.
FORMATS = {
    "mix": Format(None, open_mix, "sources", settings=None),
    "zip": Format(None, open_zip, "zip", _ZIP_SETTINGS, _ZIP_REFUSAL),
    "kinds": Format(None, open_kinds, "kinds", settings=None),
}
