"""`dataserver check-gpu`: checks the GPU route on this machine's card, and measures it."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from dataserver.cli import dataset_args
from dataserver.cli.output import echo
from dataserver_client.errors import DeviceError, UsageError
from dataserver_client.spec import DatasetSpec

_LONGEST_S = 600


@dataset_args.with_dataset_options
def check_gpu(
    choice: dataset_args.DatasetOptions,
    data: Annotated[
        str | None,
        typer.Argument(
            metavar="[DATA]",
            help="A dataset of JPEG photographs. By default, the command generates some.",
        ),
    ] = None,
    device: Annotated[
        str,
        typer.Option(
            metavar="cuda[:N]|emulated",
            help='The GPU to check. "emulated" runs the kernels on the CPU, and measures no speed.',
        ),
    ] = "cuda",
    seconds: Annotated[
        float, typer.Option(metavar="S", help="How many seconds each measurement takes.")
    ] = 4.0,
) -> None:
    """Test decoding on the GPU. This checks that it gives the CPU's bytes, and shows its speed."""
    from dataserver.cli.gpu import checks, rates, samples
    from dataserver_client import device as devices
    from dataserver_client.device.emulated import EMULATED

    if not 0 < seconds <= _LONGEST_S:
        raise UsageError(f"--seconds must be above 0 and at most {_LONGEST_S}, not {seconds}")
    spec = data and dataset_args.only_one(
        dataset_args.choose(data, choice.dataset, choice.settings()), data
    )
    try:
        gpu = devices.open_device(device, "numpy" if device == EMULATED else "cupy")
    except DeviceError as error:
        advice = "" if device == EMULATED else ". `--device emulated` checks the bytes with no GPU"
        raise DeviceError(f"{str(error).partition(', or pass device=None')[0]}{advice}") from None
    with gpu.selected():
        echo(f"Checking {gpu.description()}")
    with tempfile.TemporaryDirectory() as folder, dataset_args.no_warnings():
        is_card = device != EMULATED
        odd = DatasetSpec(samples.write_odd_files(Path(folder, "odd")))
        count = samples.MANY if is_card else samples.FEW
        photos = spec or DatasetSpec(samples.write_photos(Path(folder, "photos"), count))
        with _daemon_kept(odd):
            results = [
                checks.same_bytes("built-in files", odd, device, gpu, samples.MANY, mixes=True)
            ]
            results += [
                checks.same_bytes(data or "generated photographs", photos, device, gpu, count)
            ]
            results += [checks.stream_order(odd, device, gpu)] if is_card else []
            if not all(results):
                echo('FAILED. Do not use decode="gpu" here, and please report this output.')
                raise typer.Exit(1)
            if is_card:
                rates.report(photos, device, gpu, seconds)
            else:
                echo("The emulated device has no streams to check, and its speed is not a GPU's.")
    echo("Passed.")


@contextlib.contextmanager
def _daemon_kept(spec: DatasetSpec) -> Iterator[None]:
    from dataserver_client.loader import Loader

    with Loader(spec, rank=0, world_size=1) as loader:
        len(loader)
        yield
