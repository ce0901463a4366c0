"""The daemon's one event loop. All engine state belongs to its thread."""

import contextlib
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
    def __init__(self) -> None:
        self.ticks: list[Callback] = []  # called every TICK_S
        # Called before each wait, in order. One that returns true is called again at once.
        self.chores: list[Callback] = []
        self._selector = selectors.DefaultSelector()
        self._posted: deque[Callback] = deque()
        self._bell, self._rope = os.pipe()
        os.set_blocking(self._rope, False)
        self._hurried = False
        self._running = True
        self.watch(self._bell, self._run_posted)

    def watch(self, descriptor: int, on_readable: Callback) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, on_readable)

    def unwatch(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)

    def post(self, callback: Callback) -> None:
        """From any thread or signal handler: call this on the loop."""
        self._posted.append(callback)
        with contextlib.suppress(BlockingIOError):
            os.write(self._rope, b"\0")

    def hurry(self) -> None:
        """Keep the next wait short, for something that no descriptor announces."""
        self._hurried = True

    def stop(self) -> None:
        self._running = False

    def run(self) -> None:
        next_tick = 0.0
        while self._running:
            now = time.monotonic()
            if now >= next_tick:
                next_tick = now + TICK_S
                for tick in self.ticks:
                    tick()
            self._hurried = unfinished = False
            for chore in self.chores:
                unfinished |= bool(chore())
            pause_s = 0.0 if unfinished else _HURRIED_S if self._hurried else next_tick - now
            watched = self._selector.get_map()
            for number, (key, _) in enumerate(self._selector.select(pause_s)):
                # An earlier callback may have closed this descriptor.
                if not number or watched.get(key.fd) is key:
                    key.data()

    def _run_posted(self) -> None:
        os.read(self._bell, 4096)
        while self._posted:
            self._posted.popleft()()
