import itertools
import subprocess
import sys
import threading
import time

import pytest

from dataserver_client.buffering import buffered
from dataserver_client.errors import UsageError


def producers():
    return [thread for thread in threading.enumerate() if thread.name == "dataserver-buffered"]


def wait_for(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    wait_for(lambda: not producers())


@pytest.mark.parametrize("size", [1, 4, 1000])
@pytest.mark.parametrize("items", [[], [None, 0, ""], list(range(300))])
def test_each_loop_gives_the_items_in_order(size, items):
    ahead = buffered(items, size)
    assert (list(ahead), list(ahead), len(ahead)) == (items, items, len(items))


def test_it_runs_ahead_by_its_size_and_no_further():
    made = []
    ahead = buffered(map(made.append, itertools.count()), 3)
    next(ahead)
    wait_for(lambda: len(made) >= 4)
    time.sleep(0.02)
    assert len(made) == 4


class Falsy(Exception):
    def __bool__(self):
        return False


@pytest.mark.parametrize("error", [KeyError("x"), SystemExit(3), Falsy()])
def test_an_exception_arrives_after_the_items_before_it(error):
    def failing():
        yield from range(3)
        raise error

    items = iter(buffered(failing(), 8))
    assert [next(items) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(type(error)) as caught:
        next(items)
    assert caught.value is error and caught.traceback[-1].name == "failing"
    assert list(items) == []


def test_leaving_early_stops_the_thread():
    ahead = buffered(itertools.count())
    for _ in range(50):
        for _ in ahead:
            break
        with pytest.raises(ZeroDivisionError):
            for _ in ahead:
                raise ZeroDivisionError
    wait_for(lambda: not producers())


def test_a_stuck_producer_does_not_hold_the_consumer():
    stuck, released = threading.Event(), threading.Event()

    def slow():
        yield 0
        stuck.set()
        released.wait(30)
        yield from itertools.count()

    for _ in buffered(slow()):
        assert stuck.wait(10)
        break
    assert producers()
    released.set()


def test_next_and_a_loop_share_a_pass_until_it_ends_or_is_closed():
    ahead = buffered(range(4))
    assert (next(ahead), list(ahead), list(ahead)) == (0, [1, 2, 3], [0, 1, 2, 3])
    assert next(ahead) == 0
    ahead.close()
    assert (next(ahead, "closed"), list(ahead)) == ("closed", [0, 1, 2, 3])


def test_neither_a_fork_nor_the_exit_hangs():
    script = """if True:
        import itertools, os, sys
        from dataserver_client.buffering import buffered
        from dataserver_client.errors import UsageError
        ahead = buffered(itertools.count())
        next(ahead)
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        try:
            list(ahead)
        except UsageError:
            sys.exit(7)
    """
    assert subprocess.run([sys.executable, "-c", script], timeout=30).returncode == 7


def test_a_size_below_one_is_refused():
    with pytest.raises(UsageError, match="size"):
        buffered([], 0)
