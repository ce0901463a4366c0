"""`dataserver mean`: a dataset's mean image, for Caffe's mean_file or for NumPy."""

from pathlib import Path
from typing import Annotated

import typer

from dataserver.cli.dataset_args import RootOption, StageOption
from dataserver.cli.output import echo, progress_bar
from dataserver_client.spec import DatasetSpec


def mean(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="Images of one size, or a Caffe net of them.")
    ],
    out: Annotated[
        Path, typer.Argument(metavar="OUT", help="A .binaryproto or .npy that does not exist yet.")
    ],
    root: RootOption = None,
    phase: Annotated[
        str | None, typer.Option(metavar="train|test", help="A net's phase, if not train.")
    ] = None,
    stage: StageOption = None,
) -> None:
    """Write the mean image (channels first, BGR), and print the mean of each channel."""
    from dataserver.tools.mean import write_mean

    spec = DatasetSpec(path, root=root, phase=phase, stage=stage or None)
    with progress_bar() as progress:
        image, records = write_mean(spec, out, progress)
    shape = "x".join(map(str, image.shape))
    echo(f"Wrote the {shape} mean of {records:,} records to {out}")
    for value in image.mean(axis=(1, 2)):
        echo(f"mean_value: {value:.7g}")
