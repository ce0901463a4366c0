"""Chooses the store for a dataset's path."""

from dataserver.sources.local_store import LocalStore
from dataserver.sources.remote.store import RemoteStore
from dataserver.sources.store import Store
from dataserver_client.common.paths import scheme_of
from dataserver_client.spec import DatasetSpec


def store_for(path: str, spec: DatasetSpec) -> Store:
    """All the paths of a list have one scheme, which the spec has checked."""
    return RemoteStore(path, spec) if scheme_of(path) else LocalStore()
