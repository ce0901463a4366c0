import errno
import os
import resource

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataserver.native import gather, gather_files, read_files, stat_files
from dataserver.native.reads import identity_of

CONTENT = np.random.default_rng(0).integers(0, 256, 3_000_000, np.uint8)


def evict(fd):
    if hasattr(os, "posix_fadvise"):
        os.fsync(fd)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture(params=["disk", "memory"])
def fd(request, tmp_path):
    """On disk, and in a file system that may refuse reads that do not wait."""
    if request.param == "memory" and not hasattr(os, "memfd_create"):
        pytest.skip("no memfd here")
    on_disk = request.param == "disk"
    with open(tmp_path / "data" if on_disk else os.memfd_create("data"), "w+b") as file:
        file.write(CONTENT)
        file.flush()
        yield file.fileno()


def check_gather(rng, fd, offsets, sizes):
    order = rng.permutation(len(sizes))
    starts = np.empty_like(sizes)
    starts[order] = np.cumsum(sizes[order] + 3) - sizes[order]
    into = np.full(sizes.sum() + 3 * len(sizes) + 5, 7, np.uint8)
    expected = into.copy()
    for offset, size, start in zip(offsets, sizes, starts, strict=True):
        expected[start : start + size] = CONTENT[offset : offset + size]
    gather(fd, offsets, sizes, into, starts)
    assert np.array_equal(into, expected)


@settings(max_examples=30)
@given(
    seed=st.integers(0, 2**32),
    count=st.integers(0, 60),
    longest=st.sampled_from([1, 900, 200_000]),
    reach=st.sampled_from([10, 50_000, 2_800_000]),
    cold=st.booleans(),
)
def test_entries_may_repeat_overlap_and_be_empty(any_mode, fd, seed, count, longest, reach, cold):
    rng = np.random.default_rng(seed)
    if cold:
        evict(fd)
        os.pread(fd, 10_000, reach // 2)
    check_gather(rng, fd, rng.integers(0, reach, count), rng.integers(0, longest + 1, count))


@pytest.mark.parametrize(("size", "gap"), [(800, 0), (800, 17), (100_000, 4112), (50, 9000)])
def test_long_runs_of_neighbours(any_mode, fd, size, gap):
    offsets = np.arange(0, len(CONTENT) - size, size + gap)
    evict(fd)
    check_gather(np.random.default_rng(0), fd, offsets, np.full(len(offsets), size))


@pytest.mark.parametrize("first", [0, len(CONTENT) - 30])
@pytest.mark.parametrize("beyond", [1, 10**9])
def test_a_short_file_is_an_error_that_names_the_byte(any_mode, fd, first, beyond):
    end = len(CONTENT) + beyond
    with pytest.raises(EOFError, match=f"before byte {end}$"):
        gather(fd, [end - 10, first], [10, 10], np.empty(20, np.uint8), [0, 10])


def test_a_failed_read_is_an_os_error(any_mode, directory):
    with pytest.raises(IsADirectoryError):
        gather(directory, [0, 10**6], [1, 1], np.empty(2, np.uint8), [0, 1])


@pytest.mark.parametrize(
    ("offsets", "sizes", "starts"),
    [
        ([-1], [1], [0]),
        ([2**63 - 1], [5], [0]),
        ([0], [-1], [0]),
        ([0], [11], [0]),
        ([0], [1], [10]),
        ([0], [1], [-1]),
        ([0], [2**63 - 1], [2**63 - 1]),
        ([0, 0], [1], [0]),
    ],
)
def test_entries_out_of_bounds_are_refused(any_mode, fd, offsets, sizes, starts):
    with pytest.raises(ValueError):
        gather(fd, offsets, sizes, np.empty(10, np.uint8), starts)


def test_a_target_must_be_writable_and_contiguous(any_mode, fd):
    for into in np.frombuffer(bytes(4), np.uint8), np.empty(8, np.uint8)[::2]:
        with pytest.raises(ValueError):
            gather(fd, [0], [4], into, [0])


@pytest.fixture
def directory(tmp_path):
    fd = os.open(tmp_path, os.O_RDONLY)
    yield fd
    os.close(fd)


def read(directory, names, sizes):
    encoded = [os.fsencode(name) + b"\0" for name in names]
    name_starts = np.cumsum([0, *map(len, encoded)])[:-1]
    into = np.zeros(sum(sizes), np.uint8)
    packed = np.frombuffer(b"".join(encoded), np.uint8)
    result = read_files(directory, packed, name_starts, sizes, into, np.cumsum([0, *sizes])[:-1])
    return result, into.tobytes()


def write_cold_files(folder, count):
    contents = {f"é {i}": CONTENT[i : i + 1000 * i].tobytes() for i in range(count)}
    for name, content in contents.items():
        with open(folder / name, "wb", buffering=0) as file:
            file.write(content)
            evict(file.fileno())
    return contents


def test_files_are_read_whole_cold_and_warm(any_mode, tmp_path, directory):
    contents = write_cold_files(tmp_path, 40)
    names = [*contents, tmp_path / "é 3", "./" * 300 + "é 3"]
    expected = [*contents.values(), contents["é 3"], contents["é 3"]]
    descriptors = len(os.listdir("/dev/fd"))
    for _ in range(2):
        assert read(directory, names, list(map(len, expected))) == (-1, b"".join(expected))
    assert len(os.listdir("/dev/fd")) == descriptors


def test_one_free_descriptor_is_enough(any_mode, tmp_path, directory):
    contents = write_cold_files(tmp_path, 20)
    lowest_free = os.dup(directory)
    os.close(lowest_free)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free + 1, limits[1]))
    try:
        result = read(directory, contents, list(map(len, contents.values())))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert result == (-1, b"".join(contents.values()))


@pytest.mark.parametrize(
    ("name", "size"), [("gone", 1), ("é 1/x", 1), ("é 1", 999), ("é 1", 1001), ("pipe", 0)]
)
def test_the_first_file_that_differs_is_reported(any_mode, tmp_path, directory, name, size):
    write_cold_files(tmp_path, 3)
    os.mkfifo(tmp_path / "pipe")
    descriptors = len(os.listdir("/dev/fd"))
    assert read(directory, ["é 2", name, "gone"], [2000, size, 1])[0] == 1
    assert len(os.listdir("/dev/fd")) == descriptors


def test_other_failures_name_the_file(any_mode, tmp_path, directory):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError) as caught:
        read(directory, ["loop"], [1])
    assert (caught.value.errno, caught.value.filename) == (errno.ELOOP, "loop")


@pytest.mark.parametrize("start", [-1, 2, 3, 4])
def test_a_name_must_end_within_the_names(any_mode, directory, start):
    with pytest.raises(ValueError):
        names = np.frombuffer(b"a\0b", np.uint8)
        read_files(directory, names, [start], [1], np.empty(1, np.uint8), [0])


@pytest.mark.parametrize("cold", [False, True])
def test_gather_files(any_mode, tmp_path, cold):
    rng, paths = np.random.default_rng(1), [tmp_path / str(n) for n in range(5)]
    contents = CONTENT.reshape(5, -1)
    for path, content in zip(paths, contents, strict=True):
        with path.open("wb") as file:
            file.write(content)
            file.flush()
            if cold:
                evict(file.fileno())
    names = np.frombuffer(b"".join(bytes(path) + b"\0" for path in paths), np.uint8)
    table = np.array([(n * len(names) // 5, *identity_of(x.stat())) for n, x in enumerate(paths)])
    numbers, offsets = rng.integers(0, 5, 200), rng.integers(0, 500_000, 200)
    sizes = rng.integers(0, 4, 200) * rng.integers(1, 9000, 200)
    into, starts = np.zeros(sizes.sum(), np.uint8), np.cumsum(sizes) - sizes
    expected = [
        contents[n, at:][:size] for n, at, size in zip(numbers, offsets, sizes, strict=True)
    ]

    def read():
        return gather_files(names, table[numbers], offsets, sizes, into, starts)

    assert read() == -1 and np.array_equal(into, np.concatenate(expected))
    os.utime(paths[3], (0, 0))
    assert numbers[read()] == 3
    os.truncate(paths[2], 10)
    assert numbers[read()] == 2
    paths[1].unlink()
    assert numbers[read()] == 1
    table[0, 0] = len(names)
    numbers[:] = 0
    with pytest.raises(ValueError, match="a name lies outside"):
        read()


def test_stat_files(any_mode, tmp_path):
    (file := tmp_path / "a").write_bytes(b"12345")
    os.utime(file, ns=(0, -7))
    (tmp_path / "link").symlink_to("a")
    paths = [b"a", b"link", os.fsencode(file), b"missing", b"a/b"]
    names = np.frombuffer(b"\0".join([*paths, b""]), np.uint8)
    starts = np.cumsum([0, *(len(path) + 1 for path in paths[:-1])])
    folder = os.open(tmp_path, os.O_RDONLY)
    try:
        found = stat_files(folder, names, starts).tolist()
        for wrong, start in (names, -1), (names, len(names)), (names[:-1], starts[-1]):
            with pytest.raises(ValueError, match="outside the names"):
                stat_files(folder, wrong, np.array([start]))
    finally:
        os.close(folder)
    assert found == [[5, -7, file.stat().st_ctime_ns]] * 3 + [[-1] * 3] * 2
