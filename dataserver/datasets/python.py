"""Datasets that a user's Python makes. It is opaque here: only workers load it."""

import secrets
from collections.abc import Sequence
from functools import partial

from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.context import Format, OpenContext, fingerprint_of
from dataserver.sources.base import Read, RecordBytes
from dataserver.usercode.dataset import Fetch, examine
from dataserver_client.common.schema import Columns, Indices
from dataserver_client.errors import UsageError
from dataserver_client.spec import DatasetSpec
from dataserver_client.usercode.map_style import Shipped, ship_dataset
from dataserver_client.usercode.pickles import Code, code_of


class PythonDataset(Dataset):
    """A map-style dataset. It has no schema: a batch takes the form of its samples."""

    format = "python"
    schema = ()

    def __init__(self, target: OpenContext) -> None:
        spec = target.spec
        _check_format(spec, self.format)
        maker, token = ship_dataset(spec.python), secrets.token_hex(8)
        summary = maker.summary or target.opener.run_in_worker(partial(examine, maker, token))
        self.length, self.fingerprint = summary
        self.leading = (Fetch(maker, _collate_of(spec), token, length=self.length),)
        self.collated = spec.collate_fn is not None
        self.facts = {"python": maker.code.label}

    def reads(self, records: Indices) -> list[Read]:
        return []

    def keys(self, records: Indices) -> list[str]:
        return list(map(str, records.tolist()))

    def decoder(self) -> Decoder:
        return _no_columns


class DecodedDataset(Dataset):
    """A database whose keys and values a user's function turns into samples."""

    format = "decoder"
    schema = ()

    def __init__(self, target: OpenContext) -> None:
        spec = target.spec
        _check_format(spec, self.format)
        decoder = code_of("decoder", spec.decoder)
        raw = DatasetSpec(spec.path, format="raw", readers=spec.readers)
        self._raw = target.open(raw, target.opener)
        self.length = self._raw.length
        self.fingerprint = fingerprint_of(self.format, self._raw.fingerprint)
        self.leading = (Fetch(Shipped(decoder), _collate_of(spec), "", decodes=True),)
        self.collated = spec.collate_fn is not None
        self.facts = {**self._raw.facts, "decoder": decoder.label}

    def reads(self, records: Indices) -> list[Read]:
        return self._raw.reads(records)

    def keys(self, records: Indices) -> list[str]:
        return self._raw.keys(records)

    def decoder(self) -> Decoder:
        return self._raw.decoder()


def _no_columns(records: Indices, reads: Sequence[RecordBytes]) -> Columns:
    return {}


def _collate_of(spec: DatasetSpec) -> Code | None:
    return None if spec.collate_fn is None else code_of("collate_fn", spec.collate_fn)


def _check_format(spec: DatasetSpec, setting: str) -> None:
    if spec.format not in (None, setting, "raw"):
        raise UsageError(f'`{setting}` does not go with format = "{spec.format}"; leave that out')


FORMATS = {
    "python": Format(None, PythonDataset, "python", ("python", "collate_fn")),
    "decoder": Format(
        None, DecodedDataset, "decoder", ("decoder", "collate_fn", "path", "readers")
    ),
}
