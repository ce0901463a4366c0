"""Chooses the store for a dataset's path."""

from dataserver.sources.local_store import LocalStore
from dataserver.sources.store import Store
from dataserver_client.common.paths import scheme_of, title_of
from dataserver_client.errors import UsageError
from dataserver_client.spec import DatasetSpec


def store_for(path: str, spec: DatasetSpec) -> Store:
    """All the paths of a list have one scheme, which the spec has checked."""
    if scheme_of(path):
        raise UsageError(f"{title_of(path)} is a URL; copy or mount the data first")
    return LocalStore()
