"""Runs one daemon on each node of a Ray cluster, and leaves restarts to Ray."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, Self

from dataserver_client.common.checks import check_int
from dataserver_client.connection.control import ask
from dataserver_client.connection.endpoints import runtime_folder
from dataserver_client.errors import UnavailableError, UsageError
from dataserver_client.protocol.messages import Report, Status

__all__ = ["Daemons"]

_PR_SET_PDEATHSIG = 1
_RESTART_PAUSE_S = 1.0
_STOP_S = 10.0


class Daemons:
    """`dataserver serve ARGUMENTS` on every live node, or on those that have `resource`.

    Call `ray.init()` first. Returns once every daemon has opened every dataset; if one cannot
    within `timeout` seconds, stops them all and raises. Give `endpoints` to a Loader as `server`:
    they hold the daemons' keys, if any, and survive restarts. The daemons last until `close()`,
    or until this object or its process is gone.
    """

    def __init__(
        self,
        *arguments: str | os.PathLike[str],
        port: int = 5555,
        resource: str | None = None,
        timeout: float = 600.0,
    ) -> None:
        ray = _connected_ray()
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        words = [os.fspath(argument) for argument in arguments]
        if "--detach" in words:
            raise UsageError("leave out --detach: Ray can restart only a daemon that it watches")
        port = check_int("port", port, 1, 65535)
        nodes = {
            _endpoint(node["NodeManagerAddress"], port): node["NodeID"]
            for node in ray.nodes()
            if node["Alive"] and (resource is None or resource in node["Resources"])
        }
        if not nodes:
            raise UsageError(f"no live Ray node has the resource {resource!r}; see `ray status`")
        actor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_DaemonActor)
        self._actors = [
            actor.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
            ).remote(words, endpoint)
            for endpoint, node in nodes.items()
        ]
        try:
            self.endpoints = self._await_all(list(nodes), timeout)
        except BaseException:
            self.close()
            raise

    def _await_all(self, addresses: list[str], timeout_s: float) -> list[str]:
        ray, deadline = _connected_ray(), time.monotonic() + timeout_s
        waiting = dict(zip(addresses, self._actors, strict=True))
        ready = {}
        while waiting:
            for address, actor in list(waiting.items()):
                try:
                    endpoint, failure = ray.get(actor.check.remote(), timeout=_left_s(deadline))
                except ray.exceptions.GetTimeoutError:
                    endpoint, failure = None, None
                except ray.exceptions.RayError as error:
                    endpoint, failure = None, str(error)
                if endpoint:
                    ready[address] = endpoint
                    del waiting[address]
                elif failure or not _left_s(deadline):
                    failure = failure or f"not ready after {timeout_s:g} s; raise `timeout`"
                    raise UnavailableError(f"the daemon for {address} did not start: {failure}")
            time.sleep(0.05)
        return [ready[address] for address in sorted(ready)]

    def close(self) -> None:
        """Stop the daemons, and wait until their ports are free."""
        import ray

        actors, self._actors = self._actors, []
        if actors and ray.is_initialized():  # otherwise they ended with the job
            stops = [actor.stop.remote() for actor in actors]
            ray.wait(stops, num_returns=len(stops), timeout=_STOP_S + 5)
            for actor in actors:
                ray.kill(actor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _DaemonActor:
    """An actor that lives and dies with its daemon, so that Ray's restart brings back both."""

    def __init__(self, arguments: Sequence[str], endpoint: str) -> None:
        # The local socket needs no key, and shows that the daemon which answers is this one.
        name = endpoint.removeprefix("tcp://").translate(str.maketrans(":", "-", "[]"))
        self._local = f"ipc://{runtime_folder()}/ray-{name}.sock"
        self._stopping = False
        # A daemon that never became ready is not restarted, so its actor can report the reason.
        self._worth_restarting = threading.Event()
        if _connected_ray().get_runtime_context().was_current_actor_reconstructed:
            self._worth_restarting.set()
        self._log_tail: deque[str] = deque(maxlen=10)
        prctl = getattr(ctypes.CDLL(None), "prctl", lambda *_: 0)
        listen = [f"--listen={endpoint}", f"--listen={self._local}"]
        self._daemon = subprocess.Popen(
            [sys.executable, "-m", "dataserver", "serve", *listen, *arguments],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL)),
        )
        self._relay = threading.Thread(target=self._relay_log, daemon=True)
        self._relay.start()
        threading.Thread(target=self._exit_with_daemon, daemon=True).start()

    def check(self) -> tuple[str | None, str | None]:
        """Return (endpoint, None) if ready, (None, reason) if failed, or (None, None) so far."""
        if (code := self._daemon.poll()) is not None:
            self._relay.join(_STOP_S)
            return None, "".join(self._log_tail).strip() or f"it ended with status {code}"
        with contextlib.suppress(UnavailableError):
            report = ask(self._local, Status())
            if isinstance(report, Report) and report.status["pid"] == self._daemon.pid:
                rows = report.status["datasets"].values()
                if all(row["state"] == "ready" for row in rows):
                    self._worth_restarting.set()
                    return report.status["endpoints"][0], None
                return None, "; ".join(row["error"] for row in rows if row["state"] == "failed")
        return None, None

    def stop(self) -> None:
        self._stopping = True
        self._daemon.terminate()
        try:
            self._daemon.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            self._daemon.kill()

    def _relay_log(self) -> None:
        for line in self._daemon.stderr or ():
            self._log_tail.append(line)
            print(line, end="", file=sys.stderr, flush=True)

    def _exit_with_daemon(self) -> None:
        self._daemon.wait()
        self._worth_restarting.wait()
        time.sleep(_RESTART_PAUSE_S)
        if not self._stopping:
            os._exit(1)


def _connected_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise UsageError("this needs Ray. Install dataserver with its `ray` extra") from None
    if not ray.is_initialized():
        raise UsageError("call ray.init() first, to say which cluster the daemons are for")
    return ray


def _endpoint(address: str, port: int) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def _left_s(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.0)
