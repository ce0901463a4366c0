import socket
from types import SimpleNamespace

from dataserver.engine import processes


def test_a_template_that_ends_before_it_is_asked_to_fork_shows_its_status(monkeypatch, tmp_path):
    def spawn_and_wait(*arguments, spawn=processes._spawn):
        (process := spawn(*arguments)).wait(60)
        return process

    monkeypatch.setattr(processes, "_spawn", spawn_and_wait)
    monkeypatch.setattr(processes, "_adopts_orphans", lambda: True)
    environment = {"PYTHONHOME": str(tmp_path)}
    snapshot = SimpleNamespace(environment=environment, library_path=(), preload=())
    launcher, (ours, theirs) = processes.WorkerLauncher([]), socket.socketpair()
    with ours, theirs:
        assert launcher.start(theirs, snapshot).poll() == 1
    launcher.close([])
