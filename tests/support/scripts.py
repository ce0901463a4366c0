"""Runs a script as a user would: its own process, as __main__, with no guard."""

import os
import subprocess
import sys
import textwrap


def run_script(folder, source, *arguments, timeout=100, **environment):
    """Its standard output. It must succeed."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    done = subprocess.run(
        [sys.executable, script.name, *map(str, arguments)],
        cwd=folder,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
