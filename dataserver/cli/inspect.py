"""`dataserver inspect`: what a dataset is, which of its records are bad, and how it looks."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from dataserver.cli import dataset_args
from dataserver.cli.output import echo, progress_bar
from dataserver_client.errors import DataServerError, UsageError
from dataserver_client.spec import DatasetSpec


@dataclass(frozen=True)
class _InspectOptions:
    check: bool
    workers: int | None
    preview: Path | None
    by: str | None
    planning: Mapping[str, Any]


@dataset_args.with_dataset_options
def inspect(
    choice: dataset_args.DatasetOptions,
    path: Annotated[
        str, typer.Argument(metavar="PATH", help="A dataset, a config file or a Caffe net.")
    ],
    as_json: dataset_args.JsonOption = False,
    check: Annotated[
        bool, typer.Option("--check", help="Decode every record, and list the bad ones.")
    ] = False,
    preview: Annotated[
        Path | None,
        typer.Option(
            metavar="SHEET.png",
            help="Draw some records, as a trainer would get them, into this image file.",
        ),
    ] = None,
    workers: dataset_args.WorkersOption = None,
    world_size: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="With --preview, draw the clustered batches of this many ranks.",
        ),
    ] = None,
    count: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="With --preview, draw this many clustered batches for each rank.",
        ),
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="How to cluster the batches: compact, spread, stripes or random."
        ),
    ] = None,
    by: Annotated[
        str | None,
        typer.Option(metavar="FIELD", help="The field that holds the positions to cluster by."),
    ] = None,
) -> None:
    """Describe a dataset. Optionally check every record, or draw a preview."""
    given = {"world_size": world_size, "count": count, "method": method}
    planning = {name: value for name, value in given.items() if value is not None}
    if (planning or by) and preview is None:
        raise UsageError(
            "--world-size, --count, --method and --by only affect a preview; add --preview FILE"
        )
    request = _InspectOptions(check, workers, preview, by, planning)
    chosen = dataset_args.choose(path, choice.dataset, choice.settings())
    if isinstance(chosen, dict) and preview is None:
        reports = {name: _report_or_error(spec, request) for name, spec in chosen.items()}
        output: dict[str, Any] = {"datasets": reports}
        lines = [line for name, one in reports.items() for line in ("", f"[{name}]", *_lines(one))]
        del lines[0]
    else:
        output = _report(dataset_args.only_one(chosen, path), request)
        reports, lines = {path: output}, list(_lines(output))
    echo(*([json.dumps(output, default=str)] if as_json else lines))
    if any("error" in report or report.get("bad_records") for report in reports.values()):
        raise typer.Exit(1)


def _report_or_error(spec: DatasetSpec, request: _InspectOptions) -> dict[str, Any]:
    try:
        return _report(spec, request)
    except DataServerError as error:
        return {"error": str(error)}


def _report(spec: DatasetSpec, request: _InspectOptions) -> dict[str, Any]:
    from dataserver.cli.description import description_of
    from dataserver.datasets.catalog import open_dataset
    from dataserver.sources.registry import Opener

    with (
        dataset_args.no_warnings(),
        progress_bar() as progress,
        Opener(progress=progress) as opener,
    ):
        dataset = open_dataset(spec, opener)
        report = description_of(spec, dataset)
        if request.preview is not None:
            from dataserver.cli import preview

            progress("drawing", 0, None)
            with preview.picture_file(request.preview, spec, opener.sources) as file:
                if request.planning or request.by:
                    shown = preview.write_plan(spec, dataset, file, request.by, request.planning)
                else:
                    shown = preview.write_sheet(spec, dataset, file)
            report["preview"] = {"path": str(request.preview), "shows": shown}
        if request.check:
            from dataserver.cli.record_check import find_bad_records

            progress("checking", 0, dataset.length)
            report["bad_records"] = find_bad_records(spec, dataset, request.workers, progress)
    return report


def _lines(report: Mapping[str, Any]) -> Iterator[str]:
    from dataserver.cli.description import lines_of

    if "error" in report:
        yield from f"error: {report['error']}".splitlines()
        return
    yield from lines_of(report)
    if "preview" in report:
        yield from ("", "Drew {shows} in {path}".format(**report["preview"]))
    if "bad_records" in report:
        yield ""
        for bad in report["bad_records"]:
            yield "record {record} (key '{key}'): {reason}".format(**bad)
        checked = f"{report['records']:,} record{'s' * (report['records'] > 1)}"
        yield f"Checked {checked}: {len(report['bad_records']) or 'none'} bad"
