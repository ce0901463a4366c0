"""`dataserver bench`: runs a loader at full speed, and says which stage limits it."""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from dataserver.cli import dataset_args
from dataserver.cli.output import echo
from dataserver.cli.status import fetch_status
from dataserver_client.errors import (
    DatasetError,
    LimitError,
    UnavailableError,
    UsageError,
)
from dataserver_client.spec import DatasetSpec
from dataserver_client.stats import table

_CROP = 224
_CACHES = {
    "pixels": "the pixel cache spared decoding",
    "marks": "cached JPEG marks allowed crop-only decoding",
    "shared": "batches were shared with another job",
}


@dataset_args.with_dataset_options
def bench(
    choice: dataset_args.DatasetOptions,
    target: Annotated[
        str,
        typer.Argument(
            metavar="PATH_OR_NAME", help="A dataset's path, or its name in a running daemon."
        ),
    ],
    server: Annotated[
        str | None, typer.Option(metavar="ENDPOINT", help="The daemon that serves that name.")
    ] = None,
    seconds: Annotated[float, typer.Option(metavar="S", help="How many seconds to run.")] = 5.0,
    batch_size: Annotated[
        int, typer.Option(metavar="N", help="The number of records in a batch.")
    ] = 64,
    workers: dataset_args.WorkersOption = None,
    shuffle: Annotated[
        str, typer.Option(metavar="yes|no|blocks", help="How to shuffle the records.")
    ] = "yes",
    crop: Annotated[
        int | None, typer.Option(metavar="N", help="Apply RandomResizedCrop(N) and a random flip.")
    ] = None,
    pixel_cache: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE|auto",
            help="The memory for caching decoded images. The cache is off by default.",
        ),
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="cuda[:N]", help="Also copy the batches to this GPU.")
    ] = None,
    decode: Annotated[
        str,
        typer.Option(metavar="cpu|gpu|auto", help="Where to decode images. gpu needs --device."),
    ] = "cpu",
    as_json: dataset_args.JsonOption = False,
) -> None:
    """Measure a loader at full speed. This shows each stage's rate and load, and the bottleneck."""
    orders = {"yes": True, "no": False, "blocks": "blocks"}
    if shuffle not in orders:
        raise UsageError(f"--shuffle takes yes, no or blocks, not {shuffle!r}")
    if not 0 < seconds < math.inf:
        raise UsageError(f"--seconds must be a number above 0, not {seconds}")
    settings = choice.settings()
    options = {"batch_size": batch_size, "shuffle": orders[shuffle], "device": device}
    options["decode"] = decode
    data: DatasetSpec | str = target
    if server is None and not _is_local_name(target):
        data = dataset_args.only_one(dataset_args.choose(target, choice.dataset, settings), target)
        cache = None if pixel_cache == "auto" else pixel_cache or 0
        options |= {"workers": workers, "pixel_cache": cache}
    elif settings or choice.dataset or workers is not None or pixel_cache is not None:
        raise UsageError(
            f"{target} is served by a running daemon, which decides its settings, --workers and "
            "--pixel-cache. Leave those options out, or give the dataset's path"
        )
    else:
        options["server"] = server or "local"
    with dataset_args.no_warnings():
        try:
            report = _measure(data, options, crop, seconds)
        except (UsageError, LimitError) as error:
            if crop is not None or "one size" not in str(error):
                raise
            report = _measure(data, options, _CROP, seconds)
            report["recipe"]["transforms"] += ", since the images differ in size"
    report = {"dataset": target, **report}
    echo(*([json.dumps(report)] if as_json else _lines(report)))


def _is_local_name(target: str) -> bool:
    from dataserver_client.connection.endpoints import resolve

    if not target or os.sep in target or os.path.lexists(os.path.expanduser(target)):
        return False
    try:
        fetch_status(resolve("local"))
    except UnavailableError:
        raise DatasetError(
            f"{target} is not a file or folder, and no local daemon is running that could serve "
            "that name. Check the path, or name the daemon with --server"
        ) from None
    return True


def _measure(
    data: DatasetSpec | str, options: Mapping[str, Any], crop: int | None, seconds: float
) -> dict[str, Any]:
    from dataserver_client import transforms as T
    from dataserver_client.connection.embedded import job_endpoint
    from dataserver_client.connection.endpoints import resolve
    from dataserver_client.loader import Loader

    steps = None if crop is None else [T.RandomResizedCrop(crop), T.RandomHorizontalFlip()]
    endpoint = resolve(options["server"]) if "server" in options else job_endpoint()
    single_rank: dict[str, Any] = {"rank": 0, "world_size": 1, "last": "wrap"}
    skip_errors: dict[str, Any] = {"on_error": "skip", "max_bad_records": 1 << 62}
    with Loader(data, transforms=steps, **single_rank, **skip_errors, **options) as loader:
        len(loader)  # This opens the dataset.
        before = fetch_status(endpoint)
        batches = _endless_batches(loader)
        next(batches)  # Start-up is not timed.
        deadline = time.monotonic() + seconds
        for _ in batches:
            if time.monotonic() >= deadline:
                break
        stats, after = loader.stats(), fetch_status(endpoint)
    if not stats["records"]:
        raise DatasetError(
            "record {record} (key '{key}'): {reason}. No other record could be served either. List "
            "the bad records with `dataserver inspect --check`".format(**stats["bad_records"][0])
        )
    served = after["datasets"]
    length = (served[data] if isinstance(data, str) else next(iter(served.values())))["records"]
    own = "the dataset's own, if any"
    if isinstance(data, DatasetSpec):
        own = ", ".join(type(step).__name__ for step in data.transforms) or "none added"
    return {
        **stats,
        "recipe": {
            "batch_size": options["batch_size"],
            "shuffle": options["shuffle"],
            "transforms": f"RandomResizedCrop({crop}), RandomHorizontalFlip" if steps else own,
        },
        "workers": after["workers"]["limit"],
        "native": after["native"],
        "passes": (stats["records"] + stats["skipped"]) / length,
        "cache_hits": {
            name: cache["hits"] - before["caches"][name]["hits"]
            for name, cache in after["caches"].items()
        },
    }


def _endless_batches(loader: Any) -> Iterator[Any]:
    while True:
        yield from loader


def _lines(report: Mapping[str, Any]) -> Iterator[str]:
    recipe, passes = report["recipe"], report["passes"]
    order = {True: "shuffled", False: "in order", "blocks": "shuffled in blocks"}[recipe["shuffle"]]
    yield (
        f"{report['dataset']}: {report['records']:,} records in {report['elapsed_s']:.1f} s, "
        f"{order}, in batches of {recipe['batch_size']}, with up to {report['workers']} workers"
    )
    yield f"Transforms: {recipe['transforms']}"
    if passes > 1:
        yield f"Page cache: warm if the data fits, after the first of {passes:,.1f} passes"
    else:
        yield "Page cache: warm only if the data was read recently; this run read nothing twice"
    hits = [
        f"{_CACHES.get(name, name)} {n:,} times" for name, n in report["cache_hits"].items() if n
    ]
    yield f"Daemon's caches: {'warm; ' + ', and '.join(hits) if hits else 'no hits'}"
    if (decode := report["decode"])["route"] == "gpu":
        counts = f"{decode['gpu_records']:,} records, and {decode['cpu_records']:,} on the CPU"
        caveat = "; its speed is not a GPU's" if decode["device"] == "emulated" else ""
        yield f"Decoded on the device {decode['device']}: {counts}{caveat}"
    if report["native"] == "python":
        yield "The C extension is not in use, so this is the slower Python path"
    if report["skipped"]:
        yield f"Bad records were skipped {report['skipped']:,} times; `inspect --check` lists them"
    yield ""
    yield from table(report).splitlines()
