"""Fuzzes the C extension and the kernels under AddressSanitizer and UBSan.

It exits with 1 on any finding. It needs gcc and g++, with which it builds private copies of both.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FLAGS = ["-std=gnu11", "-O1", "-g", "-ffp-contract=off", "-fno-math-errno", "-shared", "-fPIC"]
FLAGS += [f"-I{ROOT / 'client/dataserver_client/device/kernels'}"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
GRACE_S = 240  # past the time asked for, after which a case counts as a hang


def build(sources: Path, library: Path) -> None:
    include = f"-I{sysconfig.get_paths()['include']}"
    files = sorted(sources.glob("*.c"))
    subprocess.run(["gcc", *FLAGS, *SANITIZERS, include, *files, "-o", library], check=True)


def sanitized_environment(cache: str) -> dict[str, str]:
    # The sanitizer must load before Python, and the C++ library with it, for simplejpeg's sake.
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    ]
    return os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python does not free everything at exit
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "DATASERVER_NATIVE": "0",
        "DATASERVER_CACHE_DIR": cache,
        "CXX": "g++",
        "CXXFLAGS": " ".join(["-O1", "-g", *SANITIZERS]),
        "PYTHONPATH": os.pathsep.join(str(ROOT / folder) for folder in (".", "client", "tests")),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="not counting the build")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int, default=0, help="the first case, to replay a finding")
    parser.add_argument("--sources", type=Path, default=ROOT / "dataserver/native/src")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        library, progress = Path(folder, "_native.so"), Path(folder, "progress")
        build(options.sources, library)
        progress.write_text(str(options.case))
        arguments = [library, progress, options.seconds, options.seed, options.case]
        command = [sys.executable, "-m", "fuzz.cases", *map(str, arguments)]
        try:
            subprocess.run(
                command,
                env=sanitized_environment(folder),
                timeout=options.seconds + GRACE_S,
                check=True,
            )
        except subprocess.SubprocessError as error:
            kind = "a hang" if isinstance(error, subprocess.TimeoutExpired) else "a fault"
            replay = f"--seed {options.seed} --case {int(progress.read_text())} --seconds 0"
            print(f"Found {kind}. Replay it with {replay}", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
