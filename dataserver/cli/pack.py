"""`dataserver pack`: a folder or list of images to an LMDB."""

import re
from pathlib import Path
from typing import Annotated

import typer

from dataserver.cli.output import echo, progress_bar
from dataserver_client.errors import UsageError
from dataserver_client.spec import DatasetSpec


def pack(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="FOLDER_OR_LIST", help="A folder of images, or a file that lists images."
        ),
    ],
    out: Annotated[
        Path, typer.Argument(metavar="OUT_LMDB", help="The LMDB to write. It must not exist yet.")
    ],
    resize: Annotated[
        str | None,
        typer.Option(
            metavar="N|WxH",
            help="Resize the shorter side to N, or resize to exactly W by H pixels.",
        ),
    ] = None,
    raw: Annotated[
        bool,
        typer.Option("--raw", help="Store BGR pixels, which take more space but need no decoding."),
    ] = False,
    root: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The folder that the listed paths are relative to."),
    ] = None,
    shuffle: Annotated[
        bool, typer.Option("--shuffle", help="Store the records in a fixed random order.")
    ] = False,
    quality: Annotated[
        int, typer.Option(metavar="Q", help="The quality of resized JPEGs, from 1 to 100.")
    ] = 95,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave out images that cannot be decoded.")
    ] = False,
) -> None:
    """Pack images into a Caffe-compatible LMDB. By default, files are stored unchanged."""
    from dataserver.tools import pack

    size = _parse_size(resize)
    with progress_bar() as progress:
        result = pack.pack(
            DatasetSpec(source, root=root),
            out,
            resize=size,
            raw=raw,
            shuffle=shuffle,
            quality=quality,
            skip_bad=skip_bad,
            progress=progress,
        )
    for problem in result.skipped:
        echo(f"skipped {problem}", err=True)
    left_out = f", and skipped {len(result.skipped):,}" if result.skipped else ""
    echo(f"Packed {result.records:,} records into {out} ({result.bytes / 1e6:,.1f} MB){left_out}")


def _parse_size(text: str | None) -> int | tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,6})(?:x(\d{1,6}))?", text.strip().lower())
    if match is None:
        raise UsageError(
            f"--resize takes a shorter side such as 256, or a size such as 320x240, not {text!r}"
        )
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])
