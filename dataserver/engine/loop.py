"""The daemon's one event loop. All engine state belongs to its thread."""

import os
import selectors
import time
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

Callback: TypeAlias = Callable[[], object]

TICK_S = 0.1
_HURRIED_S = 0.004


class Loop:
    """Each round runs the ticks that are due, then the chores, and then waits for descriptors."""

    def __init__(self) -> None:
        self.ticks: list[Callback] = []  # These are called every TICK_S.
        self.chores: list[Callback] = []  # If one returns true, the round's wait is skipped.
        self._selector = selectors.DefaultSelector()
        self._watched: dict[int, selectors.SelectorKey] = {}
        self._posted: deque[Callback] = deque()
        self._wakeups, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        self._hurried = False
        self._running = True
        self.watch(self._wakeups, self._run_posted)

    def watch(self, descriptor: int, on_readable: Callback) -> None:
        key = self._selector.register(descriptor, selectors.EVENT_READ, on_readable)
        self._watched[descriptor] = key

    def unwatch(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)
        del self._watched[descriptor]

    def post(self, callback: Callback) -> None:
        """Run the callback on the loop. Any thread or signal handler may call this."""
        self._posted.append(callback)
        try:
            os.write(self._waker, b"\0")
        except BlockingIOError:
            return  # The pipe is full, so the loop will wake anyway.

    def hurry(self) -> None:
        """Keep the next wait short, to poll for an event that has no descriptor."""
        self._hurried = True

    def stop(self) -> None:
        self._running = False

    def run(self) -> None:
        next_tick, watched = 0.0, self._watched
        while self._running:
            now = time.monotonic()
            if now >= next_tick:
                next_tick = now + TICK_S
                self._run_ticks()
            self._hurried = unfinished = False
            for chore in self.chores:
                unfinished |= bool(chore())
            pause_s = 0.0 if unfinished else _HURRIED_S if self._hurried else next_tick - now
            for key, _ in self._selector.select(pause_s):
                # An earlier callback may have closed this descriptor.
                if watched.get(key.fd) is key:
                    key.data()

    def _run_ticks(self) -> None:
        for tick in self.ticks:
            tick()

    def _run_posted(self) -> None:
        os.read(self._wakeups, 4096)
        while self._posted:
            self._posted.popleft()()
