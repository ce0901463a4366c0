"""`dataserver mean`: a dataset's mean image, for Caffe's mean_file or for NumPy."""

from pathlib import Path
from typing import Annotated

import typer

from dataserver.cli.dataset_args import RootOption, StageOption
from dataserver.cli.output import echo, progress_bar
from dataserver_client.spec import DatasetSpec


def mean(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="PATH",
            help="A dataset whose images all have one size, or a Caffe net that reads one.",
        ),
    ],
    out: Annotated[
        Path,
        typer.Argument(
            metavar="OUT", help="The .binaryproto or .npy file to write. It must not exist yet."
        ),
    ],
    root: RootOption = None,
    phase: Annotated[
        str | None,
        typer.Option(metavar="train|test", help="The phase of a Caffe net. The default is train."),
    ] = None,
    stage: StageOption = None,
) -> None:
    """Write a dataset's mean image. It is BGR, channels first. Each channel's mean is printed."""
    from dataserver.tools.mean import write_mean

    spec = DatasetSpec(path, root=root, phase=phase, stage=stage or None)
    with progress_bar() as progress:
        image, records = write_mean(spec, out, progress)
    shape = "x".join(map(str, image.shape))
    echo(f"Wrote the {shape} mean of {records:,} records to {out}")
    for value in image.mean(axis=(1, 2)):
        echo(f"mean_value: {value:.7g}")
