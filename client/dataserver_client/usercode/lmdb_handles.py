"""Reopens a dataset's LMDB handles in a worker, where py-lmdb allows one open of each file."""

import contextlib
import hashlib
import itertools
import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from dataserver_client.usercode.open_files import CheckedPath, identity_of
from dataserver_client.usercode.shared_memory import shared_mappings

_MAGIC = (0xBEEFC0DE).to_bytes(4, sys.byteorder)
_MAX_DATABASES = 256
_SIGNED_ENTRIES = 16
_ADVICE = "keep only the Environment, and call begin() and open_db() in __getitem__"

_environments: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()


class SharedEnvironment:
    """A reference to an Environment, which stays open until its last reference is gone."""

    def __init__(self, environment: Any) -> None:
        self._environment = environment

    def __getattr__(self, name: str) -> Any:
        if self._environment is None:
            raise sys.modules["lmdb"].Error("the environment is closed")
        return getattr(self._environment, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """By default a copy begins empty, and `__getattr__` would call itself for ever."""
        return SharedEnvironment, (self._environment,)

    def close(self) -> None:
        self._environment = None

    def __enter__(self) -> "SharedEnvironment":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_shared(path: Any, *arguments: Any, **options: Any) -> SharedEnvironment:
    """Replace `lmdb.open` in a worker, where a module's import and a copy may open one file."""
    import lmdb

    path = os.fsdecode(path)

    def identity() -> tuple[int, int]:
        return identity_of(os.path.join(path, "data.mdb") if os.path.isdir(path) else path)

    with contextlib.suppress(OSError, KeyError):
        return SharedEnvironment(_environments[identity()])
    if len(arguments) < 2:
        options["max_dbs"] = max(options.get("max_dbs", 0), _MAX_DATABASES)
    environment = lmdb.Environment(path, *arguments, **options)
    _environments[identity()] = environment
    return SharedEnvironment(environment)


def _signature(transaction: Any) -> str:
    """Hash the size and the first and last entries of the transaction's default database."""
    digest = hashlib.sha256(b"%d" % transaction.stat()["entries"])
    for entries in (transaction.cursor().iternext(), transaction.cursor().iterprev()):
        for part in itertools.chain.from_iterable(itertools.islice(entries, _SIGNED_ENTRIES)):
            digest.update(part)
    return digest.hexdigest()


class LmdbReducer:
    """Pickles LMDB handles. A transaction hides its environment, so it is matched by content."""

    def __init__(self) -> None:
        self._lmdb = sys.modules.get("lmdb")
        self._seen: list[Any] = []

    def __call__(self, item: Any) -> Any:
        lmdb = self._lmdb
        if lmdb is None or type(item).__name__ not in ("Environment", "Transaction", "_Database"):
            return NotImplemented
        if isinstance(item, lmdb.Environment | lmdb.Transaction):
            try:
                item.stat()
            except lmdb.Error:  # closed
                return type(None), ()
        if isinstance(item, lmdb.Environment):
            self._seen.append(item)
            return _reopen, (CheckedPath(_file_of(item)), item.flags()["readahead"])
        if isinstance(item, lmdb.Transaction):
            files = {*map(_file_of, self._seen), *_mapped_files()}
            buffers = isinstance(item.cursor().key(), memoryview)
            return _transaction, (sorted(files), _signature(item), buffers)
        if isinstance(item, lmdb._Database):
            for environment in self._seen:
                with contextlib.suppress(lmdb.Error), environment.begin(db=item) as transaction:
                    return _database, ([_file_of(environment)], _signature(transaction))
            raise ValueError(f"a named LMDB database is held without its Environment; {_ADVICE}")
        return NotImplemented


def _file_of(environment: Any) -> str:
    path = environment.path()
    file = os.path.join(path, "data.mdb") if environment.flags()["subdir"] else path
    return str(os.path.realpath(file))


def _mapped_files() -> set[str]:
    """Return the data files of the LMDBs that this process has open."""
    files = set()
    for path in {mapping.path for mapping in shared_mappings()}:
        # Closing a lock file would drop the locks that LMDB holds on it.
        if os.path.isfile(path) and not path.endswith(("lock.mdb", "-lock")):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                if _MAGIC in file.read(32):
                    files.add(path)
    return files


def _reopen(file: str, readahead: bool = True) -> SharedEnvironment:
    in_folder = os.path.basename(file) == "data.mdb"
    path = os.path.dirname(file) if in_folder else file
    return open_shared(path, subdir=in_folder, readonly=True, lock=False, readahead=readahead)


def _find(files: Sequence[str], wanted: str) -> tuple[Any, Any]:
    import lmdb

    found = []
    for environment in map(_reopen, files):
        few = environment.stat()["entries"] <= _MAX_DATABASES
        for name in [None, *(environment.dbs() if few else ())]:
            with contextlib.suppress(lmdb.Error):
                database = environment.open_db(name, create=False)
                with environment.begin(db=database) as transaction:
                    if _signature(transaction) == wanted:
                        found.append((environment, database))
    if len(found) != 1:
        raise ValueError(
            f"a transaction or database that it holds matches {len(found)} open LMDBs, and not "
            f"exactly one; {_ADVICE}"
        )
    return found[0]


def _transaction(files: Sequence[str], wanted: str, buffers: bool) -> Any:
    environment, database = _find(files, wanted)
    return environment.begin(db=database, buffers=buffers)


def _database(files: Sequence[str], wanted: str) -> Any:
    return _find(files, wanted)[1]


def share_environments() -> None:
    """From now on, datasets in this process that open one file get one Environment."""
    import lmdb

    setattr(lmdb, "open", open_shared)  # noqa: B010
