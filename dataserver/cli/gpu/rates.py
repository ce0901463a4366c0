"""Measures the GPU route on a card, beside DALI's GPU pipeline and a real training step."""

import contextlib
import importlib.util
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dataserver.cli.gpu.checks import ALONE, NORMALIZE, TRAINING, endless
from dataserver.cli.output import echo
from dataserver.cli.status import fetch_status
from dataserver_client.connection.embedded import job_endpoint
from dataserver_client.device import Device
from dataserver_client.device.transfer import await_event
from dataserver_client.loader import Loader
from dataserver_client.spec import DatasetSpec

BATCH = 256
_WARM_UP, _ROUNDS = 12, 3
_TRAINING_BATCH, _TRAINING_CORES = 128, 2


def report(spec: DatasetSpec, device: str, gpu: Device, seconds: float) -> None:
    cores = len(os.sched_getaffinity(0))
    echo(f"Crop, flip and Normalize to float16, in batches of {BATCH}, on {cores} cores:")
    with _loader(spec, device, BATCH) as loader, gpu.selected():
        batches, peer = endless(loader), _optional("nvidia.dali", lambda: _dali(spec, gpu, cores))
        ours, theirs, costs = [], [], []
        for _ in range(_ROUNDS):  # The loaders take turns, so that drift favours neither.
            steps_per_s(batches, 0, lambda: _synchronize(gpu))
            before = _counters(loader)
            ours.append(BATCH * steps_per_s(batches, seconds / _ROUNDS, lambda: _synchronize(gpu)))
            records, *spent_s = (x - y for x, y in zip(_counters(loader), before, strict=True))
            costs.append([1e6 * each / max(records, 1) for each in spent_s])
            if not isinstance(peer, str):
                theirs.append(
                    BATCH * steps_per_s(peer, seconds / _ROUNDS, lambda: _synchronize(gpu))
                )
        reasons = loader.stats()["decode"]["cpu_reasons"]
    del batches
    rate, (kernels, served, trainer) = (
        statistics.median(ours),
        map(statistics.median, zip(*costs, strict=True)),
    )
    _line("Photographs a second", f"{rate:,.0f}", "100,000 on 16 cores")
    dali = statistics.median(theirs) if theirs else 0.0
    _line(
        "DALI's GPU pipeline",
        f"{dali:,.0f}; ours is {rate / dali:.2f}x" if dali else str(peer),
        "4x",
    )
    del peer
    _line("GPU time for a photograph", f"{kernels:.1f} µs", "5 µs")
    _line("Daemon's and workers' CPU time for a photograph", f"{served:.0f} µs", "90 µs")
    _line("The trainer's CPU time for a batch", f"{trainer * BATCH / 1000:.2f} ms", "1 ms")
    share = _optional("torchvision", lambda: f"{_fed_training(spec, device, gpu, seconds):.1%}")
    _line("ResNet-50 fed by two cores, against no loading", share, "97%")
    for reason, count in reasons.items():
        echo(f"  {count:,} records were decoded on the CPU: {reason}")


def steps_per_s(steps: Iterator[Any], seconds: float, synchronize: Callable[[], object]) -> float:
    """Time the steps. The first few are not timed, since they use up prefetched batches."""
    for _ in range(_WARM_UP):
        next(steps)
    synchronize()
    began, count = time.perf_counter(), 0
    while not count or time.perf_counter() - began < seconds:
        next(steps)
        count += 1
    synchronize()
    return count / (time.perf_counter() - began)


def _line(measure: str, value: str, target: str) -> None:
    echo(f"  {measure + ':':<49}{value} (target: {target})")


def _optional(module: str, measure: Callable[[], Any]) -> Any:
    """Return a measurement that needs another library, or the reason why it failed."""
    try:
        if importlib.util.find_spec(module.partition(".")[0]) and importlib.util.find_spec(module):
            return measure()
    except Exception as error:
        return f"not measured: {str(error).strip().partition(chr(10))[0]}"
    return f"not measured: {module} is not installed"


def _loader(spec: DatasetSpec, device: str, batch_size: int, **settings: Any) -> Loader:
    settings = {**ALONE, "on_error": "replace", "last": "wrap", "color": "rgb", **settings}
    return Loader(
        spec, batch_size, shuffle=True, transforms=TRAINING, device=device, decode="gpu", **settings
    )


def _synchronize(gpu: Device) -> None:
    event = gpu.new_event()
    gpu.record(event, gpu.current_stream())
    await_event(gpu, event)
    gpu.free_event(event)


def _daemon_threads() -> list[Path]:
    status = fetch_status(job_endpoint())
    processes = status["pid"], *status["workers"]["pids"]
    return [thread for pid in processes for thread in Path(f"/proc/{pid}/task").glob("*")]


def _counters(loader: Loader) -> tuple[float, ...]:
    """Return the record count, and the busy seconds of the kernels, daemon and this process."""
    stats, served_ns = loader.stats(), 0
    for thread in _daemon_threads():
        with contextlib.suppress(OSError):
            served_ns += int((thread / "schedstat").read_text().split()[0])
    kernels_s = stats["stages"]["kernels"]["busy_s"]
    return stats["records"], kernels_s, served_ns / 1e9, time.process_time()


def _dali(spec: DatasetSpec, gpu: Device, cores: int) -> Iterator[Any]:
    if not spec.path or not os.path.isdir(spec.path):
        raise ValueError("DALI is compared only on a folder of JPEGs")
    files = [str(x) for x in Path(spec.path).rglob("*") if x.suffix.lower() in (".jpg", ".jpeg")]
    return dali_batches(files, int(gpu.name.rpartition(":")[2]), cores)


def dali_batches(files: list[str], number: int | None, threads: int) -> Iterator[Any]:
    """The same work in DALI, which decodes only each crop. Without a GPU's `number`, on the CPU."""
    dali = importlib.import_module("nvidia.dali")
    fn, types = dali.fn, dali.types
    pipeline = dali.Pipeline(BATCH, threads, number, prefetch_queue_depth=4)
    with pipeline:
        read, labels = fn.readers.file(files=files, shuffle_after_epoch=True)
        images = fn.decoders.image_random_crop(
            read,
            device="cpu" if number is None else "mixed",
            random_area=[0.08, 1.0],
            random_aspect_ratio=[3 / 4, 4 / 3],
        )
        images = fn.crop_mirror_normalize(
            fn.resize(images, size=[224, 224], interp_type=types.INTERP_LINEAR, antialias=True),
            mirror=fn.random.coin_flip(),
            mean=[255 * x for x in NORMALIZE._numbers("mean")],
            std=[255 * x for x in NORMALIZE._numbers("std")],
            dtype=types.FLOAT16,
        )
        pipeline.set_outputs(images, labels)
    pipeline.build()
    pipeline.run()
    return (pipeline.run() for _ in itertools.count())


def _fed_training(spec: DatasetSpec, device: str, gpu: Device, seconds: float) -> float:
    """Measure training with the daemon pinned to two cores. The daemon ends with this command."""
    cores = sorted(os.sched_getaffinity(0))[-_TRAINING_CORES:]
    with _loader(spec, device, _TRAINING_BATCH, output="torch", layout="NHWC") as loader:
        images = (batch[0].permute(0, 3, 1, 2) for batch in endless(loader))
        for _ in range(_WARM_UP):
            next(images)
        for thread in _daemon_threads():
            with contextlib.suppress(OSError):
                os.sched_setaffinity(int(thread.name), cores)
        import torchvision

        return training_share(torchvision.models.resnet50(), images, seconds)


def training_share(model: Any, batches: Iterator[Any], seconds: float) -> float:
    """Return the model's training rate on these batches, over its rate on one resident batch."""
    import torch

    first = next(batches)
    model = model.to(first.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9)
    labels = torch.zeros(len(first), dtype=torch.int64, device=first.device)

    def step(images: Any) -> None:
        with torch.autocast(first.device.type, torch.float16):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def rate(images: Iterator[Any]) -> float:
        return steps_per_s(map(step, images), seconds / _ROUNDS, labels.cpu)

    return statistics.median(rate(batches) / rate(itertools.repeat(first)) for _ in range(_ROUNDS))
