"""Notices what lies beside a folder's records: captions, metadata and other annotations."""

import posixpath
import re
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import PurePosixPath
from typing import TypeAlias, TypedDict

from dataserver.datasets.folder.contents import FolderContents, printable, stem_of, suffix_of
from dataserver_client.common.text_files import decode_text

# Returns a file's first bytes, given its place in the names and how many are wanted.
HeadReader: TypeAlias = Callable[[int, int], bytes]

TRANSCRIPTS = ".trans.txt"  # LibriSpeech has one in each folder, with a line for each recording.
METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
# Of endings that equally many records have, the first is taken.
CAPTION_ENDINGS = (".txt", ".caption", ".normalized.txt", ".lab")
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".txt", ".lst")
_NOTICED = (*CAPTION_ENDINGS, *TABLE_SUFFIXES, ".parquet", ".json", ".xml")
_HEAD_BYTES = 16 << 10
_MOST_TRIED = 16
_MOST_LINES = 50
_CELL = re.compile(r"""[^,;\t"{}]+""")
_QUOTED_NAME = re.compile(r'([^"/\\]{1,255}\.[A-Za-z]{3,4})"')
_YOLO_LINE = re.compile(r"\d[\d.]*(?:,?[ \t]+-?[\d.,]+(?:e[-+]?\d+)?){4,}\s*")
_CAPTION_FOLDER = re.compile(r"(?:^|/)(?:captions?|te?xts?|transcripts?|prompts?)/", re.IGNORECASE)


class Survey(TypedDict):
    """What a folder's index keeps besides its records. It is plain data."""

    role: str
    classes: list[str]
    prefix: str  # what the files' names have before the records' keys
    has_pattern: bool
    empty: list[str]  # the classes without records
    warnings: list[str]  # about the class folders and links
    notices: list[str]  # about kinds of file
    captions: str  # the ending of the caption files, if there are any
    metadata: list[str]  # the names of Hugging Face's tables
    unserved: list[str]  # advice on annotations that are datasets of their own


def survey_of(
    contents: FolderContents,
    head: HeadReader,
    folder: str | None,
    is_local: bool,
    warnings: list[str],
    prefix: str = "",
) -> Survey:
    """An archive has no `folder`. `contents` must have been arranged."""
    names, taken = contents.names, set(contents.records)
    others = {
        name: place
        for place, name in enumerate(names)
        if place not in taken and name.lower().endswith(_NOTICED)
    }
    survey = Survey(
        role=contents.role,
        classes=list(map(printable, contents.classes)),
        prefix=printable(prefix),
        has_pattern=contents.has_pattern,
        empty=contents.empty,
        warnings=warnings,
        notices=contents.left_out(folder) + contents.heic_notice(folder),
        captions="",
        metadata=[],
        unserved=[],
    )
    if not others:
        return survey

    def text_of(name: str) -> str:
        return decode_text(head(others[name], _HEAD_BYTES), name, whole=False).text

    records = [names[place] for place in contents.records]
    stems = {stem_of(name.rpartition("/")[2]): name for name in records}
    survey["metadata"] = sorted(
        printable(name) for name in others if is_metadata(name, contents.role, text_of)
    )
    paired = sorted(x for x in others if stem_of(x.rpartition("/")[2]) in stems)
    boxes = _box_annotations(paired, list(others), text_of) if contents.role == "image" else None
    if boxes and not is_local:
        survey["unserved"].append(
            f"it has {boxes[0]} annotations, such as {printable(boxes[1])}, which are not served. "
            f"They are read only from a local folder, so {_way_to_disk(folder)}"
        )
    # A large folder with a README should not pay for a search for captions.
    akin = [x for x in others if _may_be_caption(x.rpartition("/")[2], stems)]
    captions = {x: caption_files(records, akin, x) for x in CAPTION_ENDINGS}
    ending = max(captions, key=lambda x: len(records) - captions[x].count(-1))
    # Darknet keeps its labels where captions would be.
    are_labels = boxes and boxes[0] == "YOLO" and stem_of(boxes[1]) in set(map(stem_of, records))
    if max(captions[ending]) >= 0 and not (are_labels and ending == ".txt"):
        survey["captions"] = ending
    if not survey["metadata"] and not boxes:
        tables = {x for x in others if x.lower().endswith(TABLE_SUFFIXES)}.difference(paired)
        for name in sorted(tables, key=lambda x: (x.count("/"), x))[:_MOST_TRIED]:
            if (root := _root_of_table(name, text_of(name), stems)) is not None:
                survey["unserved"].append(_table_advice(name, root, folder, is_local))
                break
    if contents.role == "image" and not (survey["metadata"] or boxes or survey["unserved"]):
        survey["unserved"] += _json_advice(list(others), set(paired), text_of, stems)
    return survey


def is_annotated(survey: Survey) -> bool:
    return bool(survey["captions"] or survey["metadata"] or survey["unserved"])


def tables_above(inner: str) -> list[str]:
    """The names that metadata may have in the folders above a split's, the nearest first."""
    folders = PurePosixPath(inner).parents
    return [str(folder / name) for folder in folders for name in METADATA_NAMES]


def _json_advice(
    names: Sequence[str], paired: set[str], text_of: Callable[[str], str], stems: Mapping[str, str]
) -> list[str]:
    """JSON beside each picture, or one file that names them, may be laid out in any way."""
    files = sorted(name for name in names if name.lower().endswith(".json"))
    beside = [name for name in files if name in paired]
    if 2 * len(beside) <= len(stems):
        quoted = {x: _QUOTED_NAME.findall(text_of(x)) for x in files[:_MOST_TRIED]}
        beside = [x for x in quoted if any(stem_of(name) in stems for name in quoted[x])]
    return [
        f"its annotations in JSON files, such as {printable(name)}, are not served. To get them, "
        "write them as rows of a metadata.jsonl, or read them in a Python dataset"
        for name in beside[:1]
    ]


def _may_be_caption(file: str, stems: Container[str]) -> bool:
    stem = stem_of(file)
    return stem in stems or stem_of(stem) in stems


def caption_files(records: Sequence[str], names: Sequence[str], ending: str) -> list[int]:
    """For each record, the place in `names` of its caption, or -1."""
    places = {
        name[: -len(ending)]: place
        for place, name in enumerate(names)
        if name[-len(ending) :].lower() == ending
    }
    if not places:
        return [-1] * len(records)
    beside = [places.get(name, places.get(stem_of(name), -1)) for name in records]
    if max(beside) >= 0:
        return beside
    # In a folder of their own, captions are found by their files' names, if those all differ.
    apart = [(x.rpartition("/")[2], n) for x, n in places.items() if _CAPTION_FOLDER.search(x)]
    stems, places = [stem_of(name.rpartition("/")[2]) for name in records], dict(apart)
    if len(places) < len(apart) or len(set(stems)) < len(stems):
        return beside
    return [places.get(stem, -1) for stem in stems]


def is_metadata(name: str, role: str, text_of: Callable[[str], str]) -> bool:
    if name.endswith(TRANSCRIPTS):
        return role == "audio"
    if name.rpartition("/")[2] not in METADATA_NAMES:
        return False
    if name.endswith(".parquet"):
        return True
    text = text_of(name).strip()
    # One line of JSON may be longer than the head.
    return "file_name" in text or (text.startswith("{") and "\n" not in text)


def _box_annotations(
    paired: Sequence[str], names: Sequence[str], text_of: Callable[[str], str]
) -> tuple[str, str] | None:
    """Their format and one of their files. `paired` are named as some record is."""

    def some(names: Sequence[str], suffix: str) -> list[str]:
        return [name for name in names if suffix_of(name).lower() == suffix][:_MOST_TRIED]

    for name in some(sorted(set(names).difference(paired)), ".json"):
        text = text_of(name)
        if re.search(r'"(images|annotations|categories|licenses)"\s*:\s*\[\s*\{', text):
            return "COCO", name
    for name in some(paired, ".xml")[:1]:
        if "<annotation" in text_of(name):
            return "VOC", name
    for name in some(paired, ".txt"):
        if _YOLO_LINE.fullmatch(text_of(name).strip().partition("\n")[0]):
            return "YOLO", name
    return None


def _root_of_table(name: str, text: str, stems: Mapping[str, str]) -> str | None:
    """If most lines name a record and something else, the folder where those names start."""
    lines = [line for line in text.split("\n")[:_MOST_LINES] if line.strip()]
    is_list = name.lower().endswith((".txt", ".lst"))
    # A bare number may be anything, unless a header says that there are names.
    has_ids = not is_list and re.search("id|im|file|name", "".join(lines[:1]), re.IGNORECASE)
    roots = []
    for line in lines:
        cells = [cell.strip() for cell in _CELL.findall(line)]
        readings = [cells, line.split()] if is_list else [cells]
        for cell in (cell for cells in readings if len(cells) > 1 for cell in cells):
            folders, _, file = cell.replace("\\", "/").rpartition("/")
            record = stems.get(stem_of(file), "")
            if not record.endswith(file):
                record = stems.get(file, "") if has_ids or not file.isdigit() else ""
            if record:
                own = record.rpartition("/")[0]
                roots.append(own.removesuffix(posixpath.normpath(folders)).rstrip("/"))
                break
    return roots[0] if roots and 2 * len(roots) >= len(lines) else None


def _table_advice(name: str, root: str, folder: str | None, is_local: bool) -> str:
    found = f"the labels in its table {printable(name)} are not served"
    if not is_local:
        return f"{found}. Such a table is read only from a local folder, so {_way_to_disk(folder)}"
    start = f"{folder}/{root}".rstrip("/")
    setting = "" if root == name.rpartition("/")[0] else f', root="{start}"'
    return f"{found}. To get them, name the table: " + printable(
        f'Loader("{folder}/{name}", ...{setting})'
    )


def _way_to_disk(folder: str | None) -> str:
    return "unpack the archive" if folder is None else "copy or mount the data"
