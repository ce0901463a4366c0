"""Decides from a folder's names which files are its records, in which order and classes.

A folder on a disk, in a bucket or in an archive gets the same answer.
"""

import os
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import accumulate

from dataserver.codecs import heif, signatures
from dataserver.datasets import media
from dataserver.datasets.context import key_text

# Archivers, file servers and file systems make these folders. They are never classes.
IGNORED_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "lost+found"}
HEIC, DICOM = "HEIC", "DICOM"
_NAMES_SHOWN = 5
_UNREAD_PICTURES = {
    "camera raw": ".cr2 .cr3 .crw .nef .nrw .arw .dng .orf .raf .rw2 .pef .srw .x3f .3fr .iiq",
    DICOM: ".dcm .dicom .ima",
    "SVG": ".svg .svgz",
    "JPEG XL": ".jxl",
    "NIfTI": ".nii .nii.gz",
    "FITS": ".fits .fit .fts",
    "": ".exr .hdr .psd .xcf .tga .ico .pcx .dds .qoi .eps .wmf .emf .jxr .pfm .pam .dib .apng "
    ".btf .tf8 .jpf .jpx .j2c .mha .mhd .nrrd .mrc .svs .ndpi .czi .nd2 .lif .raw",
}
# A kind is "image", "audio", "video", or the name of a format of pictures that may be left out.
_KINDS: dict[str, str] = {
    **{x: kind or x[1:].upper() for kind, own in _UNREAD_PICTURES.items() for x in own.split()},
    **{suffix: role for role, suffixes in media.SUFFIXES.items() for suffix in suffixes},
    **dict.fromkeys(signatures.SUFFIXES, "image"),
    **dict.fromkeys(signatures.HEIF_SUFFIXES, HEIC),
}
SERVED_KINDS = ("image", HEIC, "audio", "video")


def suffix_of(name: str) -> str:
    _, dot, suffix = name.rpartition(".")
    return dot + suffix if dot and "/" not in suffix else ""


def stem_of(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and "/" not in suffix else name


def kind_of(name: str) -> str | None:
    suffix = name[name.rfind(".") :].lower()
    return _KINDS.get(name[-7:].lower() if suffix == ".gz" else suffix)


class FolderContents:
    """The records are the pictures, or without any the audio or the video files.

    `sniffed` has the kinds that only content tells, and `chosen` the names that a pattern matches.
    """

    def __init__(
        self,
        names: Sequence[str],
        sniffed: Mapping[str, str] | None = None,
        chosen: Container[str] | None = None,
    ) -> None:
        self.names, self.has_pattern = names, chosen is not None
        self._by_kind: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            kind = kind_of(name) or (sniffed and sniffed.get(name))
            if kind and (chosen is None or name in chosen):
                self._by_kind.setdefault(kind, []).append(place)
        self._heic = self._by_kind.pop(HEIC, []) if heif.reads_heif() else []
        self.role = "image"
        if "image" not in self._by_kind and not self._heic:
            found = [role for role in media.SUFFIXES if role in self._by_kind]
            self.role = max(found, key=lambda role: len(self._by_kind[role]), default="image")
        self._usual = self._by_kind.pop(self.role, [])
        self.records = self._usual + self._heic  # Each is a place in `names`.
        self.classes: list[str] = []
        self.ends: list[int] = []  # of each class's run of records
        self.empty: list[str] = []  # the classes without records
        self.outside: list[str] = []  # the files that lie beside the class folders

    def arrange(self, folders: Iterable[str], prefix: str = "") -> None:
        """Sort the records as torchvision does. `folders` are those directly below `prefix`."""
        by_folder: dict[str, list[int]] = {}
        for place in self.records:
            folder = self.names[place][len(prefix) :].rpartition("/")[0]
            by_folder.setdefault(folder, []).append(place)
        loose = by_folder.pop("", [])
        # Installing the extra for HEIC must not turn a flat folder into one of classes.
        if self._heic and self._usual and set(loose).issuperset(self._usual):
            inner = [place for places in by_folder.values() for place in places]
            self.outside, by_folder = sorted(self.names[x][len(prefix) :] for x in inner), {}
        if not by_folder:
            self.records, self.ends = sorted(loose, key=self.names.__getitem__), [len(loose)]
            return
        self.outside = sorted(self.names[place][len(prefix) :] for place in loose)
        counts, self.records = Counter[str](), []
        for folder in sorted(by_folder, key=lambda name: (name.partition("/")[0], name)):
            self.records += sorted(by_folder[folder], key=self.names.__getitem__)
            counts[folder.partition("/")[0]] += len(by_folder[folder])
        databases = self.databases(prefix)
        self.classes = sorted({*counts, *(name for name in folders if name not in databases)})
        self.ends = list(accumulate(counts[name] for name in self.classes))
        self.empty = [] if self.has_pattern else [x for x in self.classes if not counts[x]]

    def databases(self, prefix: str = "") -> set[str]:
        """The folders that hold an LMDB or a LevelDB."""
        marks = (name for name in self.names if name.endswith(("/data.mdb", "/CURRENT")))
        return {name.removeprefix(prefix).rpartition("/")[0] for name in marks}

    def layout_warnings(self, further: Mapping[str, Sequence[str]]) -> list[str]:
        """`further` has the names that each of the caller's own findings is about."""
        files = "images" if self.role == "image" else f"{self.role} files"
        where = "outside the class folders" if self.classes else "in sub-folders"
        findings = {f"{files} {where} are left out": self.outside, **further}
        return [f"{what}: {listed(names)}" for what, names in findings.items() if names]

    def left_out(self, folder: str | None) -> list[str]:
        """Count the pictures, audio and video that are no records. An archive has no `folder`."""
        sentences, unread = [], []
        for kind, places in sorted(self._by_kind.items()):
            count, example = len(places), printable(min(self.names[x] for x in places))
            if kind == HEIC:
                sentences.append(
                    f"HEIC images are left out: {count:,} of them, such as {example}. To serve "
                    f"them, {heif.INSTALL_HEIF}"
                )
            elif kind in media.SUFFIXES:
                sentences.append(
                    f"{kind} files are left out: {count:,} of them, such as {example}. To serve "
                    f"those instead, {self._way_to(places, folder)}"
                )
            else:
                unread.append(f"{count:,} {kind} (such as {example})")
        if unread:
            sentences.append(
                f"images in formats that cannot be decoded are left out: {', '.join(unread)}. "
                "Convert them to PNG or TIFF, or read them in a Python dataset"
            )
        return sentences

    def heic_notice(self, folder: str | None) -> list[str]:
        """Say that the records depend on an extra, if the folder is a dataset without it too."""
        served = len(set(self._heic).intersection(self.records)) if self._heic else 0
        if not served or not self._usual or self.has_pattern or folder is None:
            return []
        return [
            f"HEIC images are among the records because the extra `heif` is installed: "
            f"{served:,} of them. A state that was saved without the extra fits only the other "
            f"images. To serve just those, {self._way_to(self._usual, folder)}. To keep them all "
            f"and silence this note, give {printable(folder)}/**/*"
        ]

    def _way_to(self, places: Sequence[int], folder: str | None) -> str:
        if folder is None:
            return "unpack the archive and choose them with a pattern"
        suffixes = sorted({suffix_of(self.names[place])[1:] for place in places} - {""})
        ending = suffixes[0] if len(suffixes) == 1 else "{" + ",".join(suffixes) + "}"
        return f"give the pattern {printable(f'{folder}/**/*.{ending}')} as the path"


def printable(name: str) -> str:
    """A file's name as its key spells it."""
    return name if name.isascii() else key_text(os.fsencode(name))


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(printable, names[:_NAMES_SHOWN])) + more
