"""Lists the project's files that run in any thread while the file TRIP/on holds a 1."""

import mmap
import os
import sys
import threading

_folder, _seen = os.environ["TRIP"], set()
with open(os.path.join(_folder, "on"), "rb") as _file:
    _on = mmap.mmap(_file.fileno(), 1, prot=mmap.PROT_READ)


def _is_timer(frame):
    while frame and frame.f_code.co_name != "_run_ticks":
        frame = frame.f_back
    return frame is not None


def _note(frame, event, argument):
    if event == "call" and _on[0] and "dataserver" in str(frame.f_globals.get("__package__")):
        line = f"{'timer' if _is_timer(frame) else 'trip'} {frame.f_code.co_filename}"
        if line.endswith(".py") and line not in _seen:
            _seen.add(line)
            with open(os.path.join(_folder, "files"), "a") as file:
                print(line, file=file)


sys.setprofile(_note)
threading.setprofile(_note)
