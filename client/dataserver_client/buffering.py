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
    """What the two threads share. The producer never refers to the consumer, so that can die."""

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


def _stop(line: _BufferQueue[T], thread: threading.Thread) -> None:
    if line.process != os.getpid():  # a fork has no thread, and perhaps a lock held for good
        return
    line.end()
    if thread is not threading.current_thread():
        thread.join(_JOIN_S)  # a producer that is stuck in its own code ends once it returns
    line.items.clear()


class _Consumer(Iterator[T]):
    def __init__(self, iterable: Iterable[T], size: int) -> None:
        self._line: _BufferQueue[T] = _BufferQueue(size)
        thread = threading.Thread(
            target=self._line.produce, args=(iterable,), name="dataserver-buffered", daemon=True
        )
        thread.start()
        self.close = weakref.finalize(self, _stop, self._line, thread)

    def __next__(self) -> T:
        line = self._line
        if line.process != os.getpid():
            raise UsageError("this buffered pass began before a fork. Start a new one here")
        with line.changed:
            line.changed.wait_for(lambda: line.items or line.ended)
            if line.items and self.close.alive:
                line.changed.notify_all()
                return line.items.popleft()
        self.close()
        error, line.error = line.error, None
        try:
            raise StopIteration if error is None else error
        finally:
            del error  # or its traceback would refer to itself


class buffered(Generic[T]):
    """The items of `iterable`, in order, made up to `size` ahead on a background thread.

    The producer's exception reaches the consumer after the items before it. Leaving a loop early
    stops the thread. Each loop starts a new pass over `iterable`; `next()` works too,
    and loops then share its pass until that ends or is closed.
    """

    def __init__(self, iterable: Iterable[T], size: int = 4) -> None:
        self._iterable = iterable
        self._size = check_int("buffered's size", size, 1)
        self._stepping: _Consumer[T] | None = None

    def __iter__(self) -> Iterator[T]:
        if self._stepping and not self._stepping.close.alive:
            self._stepping = None
        return self._stepping or _Consumer(self._iterable, self._size)

    def __next__(self) -> T:
        self._stepping = self._stepping or _Consumer(self._iterable, self._size)
        return next(self._stepping)

    def __len__(self) -> int:
        if not isinstance(self._iterable, Sized):
            raise TypeError(f"{type(self._iterable).__name__} has no length")
        return len(self._iterable)

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """Stop the pass that `next()` began."""
        if self._stepping:
            self._stepping.close()
