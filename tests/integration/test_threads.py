"""One loader in several threads."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.daemon import eventually


def test_threads_that_share_an_iterator_get_each_batch_once(daemon):
    with daemon.loader("raw", 2, fields=("label",)) as loader, ThreadPoolExecutor(4) as pool:
        batches = iter(loader)
        shares = pool.map(lambda _: [batch.label for batch in batches], range(4), timeout=30)
        assert sorted(n for share in shares for labels in share for n in labels) == [*range(103)]
        assert loader.state_dict()["epoch"] == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_while_another_thread_waits_for_a_batch(daemon):
    with daemon.loader("raw", 103, fields=("label",)) as loader:
        waiting = threading.Thread(target=list, args=(loader,))
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            waiting.start()
            eventually(lambda: loader._connection)
            if not (child := os.fork()):
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(10)
                    os._exit(len(next(iter(loader)).label))
                finally:
                    os._exit(1)
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        waiting.join(30)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 103
