"""What a dataset shares with the trainer stays shared, or is refused by name."""

import gc
import gzip
import mmap
import multiprocessing
import os
import tempfile
from multiprocessing.shared_memory import SharedMemory

import h5py
import lmdb
import numpy as np
import pytest

from dataserver_client import DatasetError, Loader, UsageError
from dataserver_client.usercode import long_lists
from support.daemon import eventually, is_running

pytestmark = pytest.mark.slow


class Holding:
    def __init__(self, read, held, length=4):
        self.read, self.held, self.length = read, held, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(self.held, index)


@pytest.fixture(params=["RawArray", "view", "SharedMemory", "memmap", "manager"])
def shared(request, tmp_path):
    if request.param == "RawArray":
        yield multiprocessing.RawArray("q", 8)
    elif request.param == "view":
        yield np.frombuffer(multiprocessing.Array("q", 1 << 14).get_obj(), np.int64)[:5:-2]
    elif request.param == "SharedMemory":
        memory = SharedMemory(create=True, size=64)
        request.addfinalizer(memory.unlink)
        request.node.memory = memory
        yield np.ndarray(8, np.int64, memory.buf)
    elif request.param == "memmap":
        yield np.memmap(tmp_path / "cache", np.int64, "w+", offset=8, shape=8)
    else:
        with multiprocessing.get_context("spawn").Manager() as manager:
            yield manager.list([0] * 8)


def test_changes_to_shared_memory_pass_both_ways(shared):
    def read(held, index):
        held[4 + index] = index + 1
        return int(held[index])

    with Loader(Holding(read, shared), 4, timeout=60) as loader:
        shared[1] = 7
        assert next(iter(loader)).tolist() == [0, 7, 0, 0]
    assert list(shared[4:8]) == [1, 2, 3, 4]


def test_shared_memory_is_kept_for_a_dataset_that_the_trainer_has_dropped():
    dataset = Holding(lambda held, index: held.value, multiprocessing.RawValue("q", 7))
    with Loader(dataset, 4, timeout=60) as loader:
        del dataset
        gc.collect()
        others = [multiprocessing.RawValue("q", 9) for _ in range(8)]
        assert next(iter(loader)).tolist() == [7] * 4 and others


def test_a_worker_s_end_does_not_remove_shared_memory(batches):
    memory = SharedMemory(create=True, size=8)
    try:
        memory.buf[0] = 7
        dataset = Holding(lambda held, index: (held.buf[0], os.getpid()), memory)
        for _ in range(2):
            values, workers = batches(dataset)[0]
            assert values.tolist() == [7] * 4
            eventually(lambda workers=workers: not any(map(is_running, workers)))
    finally:
        memory.unlink()


def test_a_module_s_shared_memory_is_the_trainers(project, batches):
    source = "import multiprocessing\nEPOCH = multiprocessing.Value('i', 0, lock={})\n"
    source += "def build(): return [EPOCH.value]"
    data = project(data=source.format(False))
    data.EPOCH.value = 3
    assert batches(data.build)[0].tolist() == [3]
    with pytest.raises(UsageError, match=r"locked\.EPOCH cannot be copied.*lock=False"):
        batches(project(locked=source.format(True)).build)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: multiprocessing.Value("i"), "lock=False"),
        (lambda path: multiprocessing.Pipe()[0], "only a forked process"),
        (lambda path: mmap.mmap(-1, 8), "shared mmap"),
        (lambda path: np.frombuffer(mmap.mmap(-1, 8)), "anonymous shared memory"),
        (lambda path: open(path, "w"), "open for writing"),  # noqa: SIM115
        (lambda path: gzip.open(path, "wt"), "open stream"),  # noqa: SIM115
    ],
)
def test_what_cannot_be_shared_is_refused_by_name(tmp_path, make, words):
    with pytest.raises(UsageError, match=rf"Holding .* because of held\['part'\]: .*{words}"):
        Loader(Holding(None, {"part": make(tmp_path / "file")}))


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", None), ("utf-16", ""), ("latin-1", "\r\n"), ("utf-8", "\n"), ("utf-8", "\r")],
)
def test_an_open_text_file_gives_the_trainers_lines(batches, tmp_path, encoding, newline):
    path = tmp_path / "lines"
    path.write_bytes("".join(f"é{n}\rü\r\n" for n in range(8)).encode(encoding))

    def read(held, index):
        file, positions = held
        positions.setdefault(0, file.tell())
        file.seek(positions[index])
        return file.readline()

    with open(path, encoding=encoding, newline=newline) as file:
        file.readline()
        positions, lines = zip(*[(file.tell(), file.readline()) for _ in range(4)], strict=True)
        file.seek(positions[0])
        path.unlink()
        dataset = Holding(read, (file, dict(enumerate(positions[1:], 1))))
        assert batches(dataset) == [list(lines)]
        assert file.readline() == lines[0]


def private_bytes():
    with open("/proc/self/smaps_rollup") as sizes:
        return sum(int(line.split()[1]) << 10 for line in sizes if line.startswith("Anonymous"))


@pytest.mark.parametrize("make", [str, lambda path: (path, 1), lambda path: {"path": path}])
def test_workers_do_not_each_hold_a_long_list(batches, make):
    def read(held, index):
        return str(held[index * 1000]), isinstance(held, list), private_bytes()

    paths = [make(f"/data/{n:0100}.jpg") for n in range(200_000)]
    (_, _, idle), (names, are_lists, sizes) = (
        batches(Holding(read, held, length), 200)[0] for held, length in [([""], 1), (paths, 200)]
    )
    assert names == list(map(str, paths[::1000])) and are_lists.all()
    assert sizes.max() - idle[0] < 10 << 20  # the paths take 32 MB


@pytest.mark.parametrize(
    "use",
    [
        lambda x: (x[-1], x[3:9:2], x[np.int64(2)], len(x), bool(x)),
        lambda x: (x[1].append(0), x[1], list(x)[1]),
        lambda x: (x.append(["b"]), x[-1], len(x), x.index(["b"])),
        lambda x: (x.__setitem__(0, 1), x.sort(key=str), x[:2], x[-2:]),
        lambda x: (["1"] in x, x == list(x), [0, *x] == [0] + x, len(x + x), next(reversed(x))),  # noqa: RUF005
        lambda x: (np.array(x).shape, str(x)[:20], isinstance(x, list), hasattr(x, "shape")),
    ],
)
def test_a_packed_list_behaves_as_the_list(use):
    items = [[str(n)] for n in range(100)]
    assert use(long_lists.LongList(*long_lists.pack(items))) == use(items)


def test_a_list_whose_items_are_also_held_elsewhere_is_not_packed():
    items = [{"path": str(n), "boxes": []} for n in range(100)]
    assert long_lists.pack(items)
    boxes = items[50]["boxes"]
    assert long_lists.pack(items) is None and boxes == []


def item(held, index):
    return int(held[index])


@pytest.mark.parametrize("view", [lambda rows: rows, np.asarray])
def test_a_read_only_map_is_the_trainers_file_even_if_that_is_replaced(tmp_path, view):
    np.save(path := tmp_path / "rows.npy", np.zeros(4, int))
    writer, rows = np.load(path, mmap_mode="r+"), view(np.load(path, mmap_mode="r"))
    path.unlink()
    np.save(path, np.ones(4, int))
    with Loader(Holding(item, rows), 4, timeout=60) as loader:
        writer[1] = 7
        assert next(iter(loader)).tolist() == [0, 7, 0, 0]


@pytest.mark.parametrize("kind", ["hdf5", "lmdb"])
def test_a_database_that_is_replaced_is_not_opened_in_its_place(tmp_path, kind):
    def create(path):
        return h5py.File(path, "w") if kind == "hdf5" else lmdb.open(str(path), subdir=False)

    create(tmp_path / "new").close()
    with create(tmp_path / "db") as held, Loader(Holding(max, held), timeout=60) as loader:
        os.replace(tmp_path / "new", tmp_path / "db")
        with pytest.raises(
            DatasetError, match=r"db, which the trainer had open, has been replaced"
        ):
            list(loader)


def test_a_descriptor_s_number_is_refused():
    dataset = Holding(item, [1] * 4)
    with open(__file__) as file:
        dataset.shard_fds = [file.fileno()]
        with pytest.raises(UsageError, match="shard_fds holds the descriptor of an open file"):
            Loader(dataset)


def test_a_worker_s_copy_does_not_remove_the_trainers_temporary_file(batches, tmp_path):
    with tempfile.NamedTemporaryFile(dir=tmp_path) as file:
        (workers,) = batches(Holding(lambda held, index: os.getpid(), file))
        eventually(lambda: not any(map(is_running, workers)))
        assert os.path.exists(file.name)
