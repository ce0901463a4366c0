import os

import numpy as np
import pytest

from dataserver.native import read_files


@pytest.mark.parametrize("modified", [1_700_000_000_123_456_789, -1_500_000_000])
def test_a_file_with_another_time_is_reported(any_mode, tmp_path, modified):
    (file := tmp_path / "a").write_bytes(b"x")
    os.utime(file, ns=(0, modified))
    time, names = file.stat().st_mtime_ns, np.frombuffer(os.fsencode(file) + b"\0", np.uint8)

    def read(times):
        return read_files(-1, names, [0, 0], [1, 1], np.empty(2, np.uint8), [0, 1], times)

    assert read([time, time]) == read(None) == -1
    assert read([time, time + 1]) == 1
    with pytest.raises(ValueError):
        read([time])
