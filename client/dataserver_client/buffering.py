"""Prefetching for any Python iterable."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from typing import Generic, TypeVar

from dataserver_client.common.checks import check_int
from dataserver_client.errors import UsageError

T = TypeVar("T")

_JOIN_S = 1.0


class _BufferQueue(Generic[T]):
    """What both threads share. It never refers to the consumer, so that can be collected."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.process = os.getpid()
        self.items: deque[T] = deque()
        self.changed = threading.Condition()
        self.ended = False
        self.error: BaseException | None = None

    def produce(self, iterable: Iterable[T]) -> None:
        try:
            source = iter(iterable)
            while self._has_room():
                item = next(source)
                with self.changed:
                    self.items.append(item)
                    self.changed.notify_all()
                del item
        except StopIteration:
            pass
        except BaseException as error:
            self.error = error
        self.end()

    def _has_room(self) -> bool:
        with self.changed:
            self.changed.wait_for(lambda: self.ended or len(self.items) < self.size)
            return not self.ended

    def end(self) -> None:
        with self.changed:
            self.ended = True
            self.changed.notify_all()


def _stop(queue: _BufferQueue[T], thread: threading.Thread) -> None:
    if queue.process != os.getpid():  # A forked child has no thread, and the lock may stay held.
        return
    queue.end()
    if thread is not threading.current_thread():
        thread.join(_JOIN_S)  # a producer that is stuck in its own code ends once it returns
    queue.items.clear()


class _Consumer(Iterator[T]):
    def __init__(self, iterable: Iterable[T], size: int) -> None:
        self._queue: _BufferQueue[T] = _BufferQueue(size)
        thread = threading.Thread(
            target=self._queue.produce, args=(iterable,), name="dataserver-buffered", daemon=True
        )
        thread.start()
        self.close = weakref.finalize(self, _stop, self._queue, thread)

    def __next__(self) -> T:
        queue = self._queue
        if queue.process != os.getpid():
            raise UsageError(
                "this loop over buffered() began before a fork. Start a new loop in this process"
            )
        with queue.changed:
            queue.changed.wait_for(lambda: queue.items or queue.ended)
            if queue.items and self.close.alive:
                queue.changed.notify_all()
                return queue.items.popleft()
        self.close()
        error, queue.error = queue.error, None
        try:
            raise StopIteration if error is None else error
        finally:
            del error  # This avoids a reference cycle through the traceback.


class buffered(Generic[T]):
    """The items of `iterable`, in order, made up to `size` ahead on a background thread.

    The producer's exception reaches the consumer after the items before it. Leaving a loop early
    stops the thread. Each loop starts a new pass over `iterable`; `next()` works too,
    and loops then share its pass until that ends or is closed.
    """

    def __init__(self, iterable: Iterable[T], size: int = 4) -> None:
        self._iterable = iterable
        self._size = check_int("buffered's size", size, 1)
        self._stepped: _Consumer[T] | None = None

    def __iter__(self) -> Iterator[T]:
        if self._stepped and not self._stepped.close.alive:
            self._stepped = None
        return self._stepped or _Consumer(self._iterable, self._size)

    def __next__(self) -> T:
        self._stepped = self._stepped or _Consumer(self._iterable, self._size)
        return next(self._stepped)

    def __len__(self) -> int:
        if not isinstance(self._iterable, Sized):
            raise TypeError(f"{type(self._iterable).__name__} has no length")
        return len(self._iterable)

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """Stop the pass that `next()` began."""
        if self._stepped:
            self._stepped.close()
