"""A real engine whose loop runs only when a test says so, which makes races repeatable."""

import contextlib
import time
from typing import NamedTuple

import numpy as np

from dataserver.engine.engine import Engine, OpenRequest
from dataserver.engine.loop import Loop
from dataserver.engine.memory import SharedBuffer
from dataserver.engine.settings import Settings
from dataserver_client.prefetch.assembly import BlockView
from dataserver_client.protocol.messages import Recipe, Want
from dataserver_client.transforms import to_dict


class _Reached(Exception):
    pass


class SteppedLoop(Loop):
    def until(self, condition, seconds=20):
        """Run until `condition()` is true. It is looked at before any event is handled."""
        deadline = time.monotonic() + seconds

        def check():
            if condition():
                raise _Reached
            assert time.monotonic() < deadline, f"still not so after {seconds} s"

        self.chores.append(check)
        try:
            with contextlib.suppress(_Reached):
                self.run()
        finally:
            self.chores.remove(check)


class SteppedEngine(Engine):
    def __init__(self, **settings):
        self.loop = SteppedLoop()
        super().__init__(self.loop, Settings(workers=1, memory=1 << 30, **settings))
        self.loop.chores.append(self.advance)

    def close_sessions(self):
        for session in list(self.sessions):
            session.close()

    def close(self):
        self.close_sessions()
        super().close()


class Sent(NamedTuple):
    columns: dict[str, np.ndarray]  # copies
    memory: SharedBuffer
    size: int


class Client:
    """One session, and the sink for its replies."""

    def __init__(self, engine, spec, transforms=(), **recipe):
        self._loop = engine.loop
        self._wants = []
        self._sent = {}
        self.session = None
        recipe = Recipe(transforms=tuple(map(to_dict, transforms)), **recipe)
        order = OpenRequest("data", lambda: spec, recipe, True, "user")
        engine.open(order, self, self._on_opened, self._on_error)
        self._loop.until(lambda: self.session)

    def want(self, records, positions=None):
        """Always in the same slot, so it cancels a Want that is still open."""
        positions = records if positions is None else positions
        indices = (np.array(numbers, np.int64) for numbers in (records, positions))
        self._wants.append(Want(len(self._wants), *indices, slot=0))
        self.session.want(self._wants[-1])

    def get(self, *arguments, **options):
        self.want(*arguments, **options)
        self._loop.until(lambda: self._wants[-1].id in self._sent)
        return self._sent[self._wants[-1].id]

    def send_made(self, made, slot, memory, size, persistent):
        assert not made.bad
        rows = len(self._wants[made.id].records)
        columns = {x.name: BlockView.of(x, rows).within(memory.content).copy() for x in made.blocks}
        self._sent[made.id] = Sent(columns, memory, size)

    def send_failed(self, failed):
        raise failed.error()

    def _on_opened(self, session, opened):
        self.session, self.opened = session, opened

    def _on_error(self, error):
        raise error
