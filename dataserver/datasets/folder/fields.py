"""Adds a folder's captions and metadata to its records, and says so if they are not served."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.combine.kinds import with_kinds
from dataserver.datasets.combine.parts import Part, WrappedDataset
from dataserver.datasets.combine.zip import PartMapping, ZipDataset, implied_kinds
from dataserver.datasets.context import OpenContext, fingerprint_of
from dataserver.datasets.field_names import chosen_fields, field_names
from dataserver.datasets.folder.captions import CaptionsDataset
from dataserver.datasets.folder.contents import listed
from dataserver.datasets.folder.metadata import MetadataDataset
from dataserver.datasets.folder.records import FolderFiles
from dataserver.datasets.folder.survey import Survey
from dataserver.datasets.notes import FieldWarning
from dataserver.datasets.splits import split_in
from dataserver.sources.base import Read, RecordBytes
from dataserver_client.common.schema import Columns, Indices
from dataserver_client.errors import BadRecordError, DataChangedError, DatasetError, UsageError

log = logging.getLogger("dataserver")

_FIELDS_SHOWN = 8


class _Offer(NamedTuple):
    """A field that the folder can serve."""

    dataset: Dataset
    field: str  # as that dataset calls it
    column: str | None = None  # the metadata's column that names each row's file, if any does


class MetadataAbove(NamedTuple):
    """A table in a folder above a split's, with the survey as that folder would give it."""

    survey: Survey
    open_files: Callable[[], FolderFiles]


def with_further_fields(
    records: Dataset,
    survey: Survey,
    open_files: Callable[[], FolderFiles],
    context: OpenContext,
    title: str,
    advice: str | None = None,
    above: MetadataAbove | None = None,
) -> Dataset:
    """`advice` says how to serve annotations that are a dataset of their own.

    Without `select`, the records and the fingerprint stay those of the folder alone.
    """
    spec, role = context.spec, survey["role"]
    unserved = [advice] if advice else list(survey["unserved"])
    captions = metadata = None
    try:
        files = open_files() if survey["captions"] or survey["metadata"] else None
        if files and survey["captions"]:
            captions = CaptionsDataset(records, files, survey, spec.encoding)
        if files and survey["metadata"]:
            metadata = MetadataDataset(records, files, survey, spec.encoding, context.opener)
        elif above:
            survey, files = above.survey, above.open_files()
            metadata = MetadataDataset(records, files, survey, spec.encoding, context.opener)
    except DataChangedError:
        raise
    except (DatasetError, BadRecordError, OSError) as error:
        # A loader that needs only the pictures must not fail for what lies beside them.
        if not {role, "label"}.issuperset(_selected(context)):
            raise DatasetError(f"the annotations in {title} cannot be read: {error}") from None
        unserved.append(f"its annotations are not served, because they cannot be read: {error}")
    offers = _offers(records, captions, metadata, role)
    if spec.select:
        usual = {name: stored for stored, name in field_names(offers).items()}
        try:
            names = chosen_fields(spec, usual, offers, title)
        except UsageError as error:
            raise UsageError(". Also, ".join([str(error), *unserved])) from None
    else:
        names = _usual_names(offers, records, metadata, survey)
    chosen = {name: offers[stored] for name, stored in names.items()}
    further = [name for name, x in chosen.items() if x.dataset is not records or x.column]
    dataset = records
    if spec.select or further:
        dataset = _FolderWithFields(records, chosen, metadata, bool(spec.select), title)
    files_served = [name for name, stored in names.items() if stored == role]
    warnings = _layout_warnings(survey, bool(unserved or offers.keys() - {role, "label"}))
    for warning in warnings:
        log.warning("%s: %s", title, warning)
    warnings += [FieldWarning.of(f"{title}: {x}", files_served) for x in survey["notices"]]
    waiting = further if spec.select else [name for name in further if name != "label"]
    if waiting and not spec.select:
        unserved.append(_how_to_ask(names, waiting, survey, bool(metadata and metadata.mismatch)))
    elif not further and offers.keys() - {role, "label"}:
        unserved.append(f"`select` leaves out its {listed(list(offers)[2:])}")
    if unserved:
        text = f"{title}: " + ". Also, ".join(unserved)
        warnings.append(FieldWarning.of(text, files_served, waiting))
    for source in filter(None, (captions, metadata)):
        own = [x for x in further if chosen[x].dataset is source or chosen[x].column]
        warnings += [FieldWarning.of(f"{title}: {x}", own) for x in source.facts["warnings"] if own]
    if _has_splits(survey) and (served := further if role == "image" else list(names)):
        text = f"{title}: its splits {listed(survey['classes'])} are served together, as classes"
        warnings.append(FieldWarning.of(f'{text}. Choose one, as in split="train"', served))
    dataset.facts = {**records.facts, **({"warnings": warnings} if warnings else {})}
    if "label" in chosen and chosen["label"].dataset is metadata and not spec.classes:
        dataset.facts["classes"] = []  # The folders' names are not those of these labels.
    has_mask = "mask" in chosen and chosen["mask"].column
    return with_kinds(dataset, implied_kinds(dataset), None) if has_mask else dataset


def _selected(context: OpenContext) -> Sequence[str]:
    select = context.spec.select or ()
    return select if isinstance(select, tuple) else list(select.values())


def _offers(
    records: Dataset, captions: Dataset | None, metadata: MetadataDataset | None, role: str
) -> dict[str, _Offer]:
    """Every field by the name that `select` knows. The metadata's `label` hides the folder's."""
    offers = {role: _Offer(records, role), "label": _Offer(records, "label")}
    if metadata:
        offers |= {name: _Offer(records, role, name) for name in metadata.further_files}
        offers |= {
            x.name + "_" * (x.name == role): _Offer(metadata, x.name) for x in metadata.schema
        }
    if captions:
        offers[field_names(["text"], offers)["text"]] = _Offer(captions, "text")
    return offers


def _usual_names(
    offers: dict[str, _Offer], records: Dataset, metadata: MetadataDataset | None, survey: Survey
) -> dict[str, str]:
    """Name the fields for a loader without `select`. This may add to `offers`."""
    stored = list(offers)[2:]
    # Without class folders the label would always be 0, which the metadata corrects.
    has_classes = not {"images", "imgs", "data", "audio", "videos"}.issuperset(survey["classes"])
    corrects = metadata and metadata.has_class_labels and not (has_classes or metadata.mismatch)
    if offers["label"].dataset is metadata and not corrects:
        offers["/label"] = _Offer(records, "label")
        stored.append("label")
    names = {survey["role"]: survey["role"], "label": "/label" if "/label" in offers else "label"}
    return names | {name: x for x, name in field_names(stored, names).items()}


def _how_to_ask(
    names: dict[str, str], further: list[str], survey: Survey, needs_select: bool
) -> str:
    kind = "captions" if survey["role"] == "image" else "transcripts"
    found = [f"{kind} in {survey['captions']} files"] if survey["captions"] else []
    found += [f"the columns of {survey['metadata'][0]}"] if survey["metadata"] else []
    setting, asked = "fields", [survey["role"], *further[:_FIELDS_SHOWN]]
    if needs_select or names.get("label_") == "label":
        setting, asked = "select", [survey["role"], *(names[name] for name in asked[1:])]
    quoted = ", ".join(f'"{name}"' for name in asked)
    return f"{' and '.join(found)} are not served. To get them, pass {setting}=[{quoted}]"


def _has_splits(survey: Survey) -> bool:
    filled = set(survey["classes"]).difference(survey["empty"])
    return len(filled) > 1 and all(map(split_in, filled))


def _layout_warnings(survey: Survey, is_annotated: bool) -> list[str]:
    # A folder such as `annotations` has no images, and the warning about annotations covers it.
    if not survey["empty"] or is_annotated:
        return list(survey["warnings"])
    files = "images" if survey["role"] == "image" else f"{survey['role']} files"
    empty = f"classes without {files} keep their numbers: {listed(survey['empty'])}"
    return [empty, *survey["warnings"]]


class _FolderWithFields(ZipDataset):
    """A folder's records with further fields.

    If `select` names a column of the metadata, there is a record for each of its rows instead.
    """

    def __init__(
        self,
        records: Dataset,
        chosen: dict[str, _Offer],
        metadata: MetadataDataset | None,
        is_selected: bool,
        title: str,
    ) -> None:
        self._records, self._refusal = records, ""
        self._of_rows = {
            x for x, offer in chosen.items() if offer.dataset is metadata or offer.column
        }
        order: Indices | None = None  # the folder's record for each of these
        if metadata and self._of_rows and metadata.mismatch:
            if is_selected:
                order = metadata.records_of_rows()
            else:
                self._refusal = f"{title}: {metadata.mismatch}"
        parts: dict[tuple[int, str | None], tuple[Part, PartMapping]] = {}
        for name, (dataset, field, column) in chosen.items():
            own = None if dataset is metadata else order
            if metadata and column:
                own = metadata.records_of_rows(column)
            if self._refusal and name in self._of_rows:
                dataset, own = _RefusedRows(dataset, self._refusal), None
            key = id(chosen[name].dataset), column
            part, mapping = parts.get(key) or (Part("", dataset), PartMapping({}, own))
            on_request = not is_selected and name not in (records.schema[0].name, "label")
            parts[key] = (
                part,
                replace(
                    mapping,
                    names={**mapping.names, name: field},
                    on_request=mapping.on_request | ({name} if on_request else set()),
                ),
            )
        self._key_part = records, PartMapping({}, order)
        self.format, self.fingerprint = records.format, records.fingerprint
        self.length = records.length if order is None else len(order)
        self.spans = records.spans if order is None else ()
        if is_selected:
            fields = [(name, x.dataset.fingerprint, *x[1:]) for name, x in chosen.items()]
            rows = metadata.fingerprint if metadata and self._of_rows else None
            self.fingerprint = fingerprint_of(records.fingerprint, fields, rows)
        self._order = list(chosen)
        self._use(list(parts.values()))

    def _use(self, parts: Sequence[tuple[Part, PartMapping]]) -> None:
        super()._use(parts)
        self.schema = tuple(sorted(self.schema, key=lambda field: self._order.index(field.name)))

    def only(self, fields: Sequence[str]) -> Dataset:
        """The folder's own fields need no detour."""
        for part, mapping in self._parts:
            is_plain = mapping.order is None and all(mapping.names.get(x) == x for x in fields)
            if is_plain and part.dataset.fingerprint == self._records.fingerprint:
                return part.dataset.only(fields)
        return super().only(fields)


class _RefusedRows(WrappedDataset):
    """Stands for metadata that has not exactly one row for each record."""

    def __init__(self, dataset: Dataset, reason: str) -> None:
        super().__init__(dataset)
        self._reason, self.fingerprint = reason, ""

    def reads(self, records: Indices) -> list[Read]:
        return []

    def prepare(self) -> None:
        raise UsageError(self._reason)

    def decoder(self) -> Decoder:
        return functools.partial(_refuse, self._reason)


def _refuse(reason: str, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
    raise BadRecordError(reason)
