"""Requests to one bucket or web server: retried, conditional, and with errors that hold no secret.

obstore hangs in a forked child once it has been used, so only the daemon's own process uses this.
"""

import base64
import errno
import functools
import hashlib
import logging
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import numpy as np

from dataserver.sources.remote.credentials import Login, Variables, find_login
from dataserver.sources.remote.failures import StoreFailure
from dataserver_client.common.paths import title_of
from dataserver_client.common.schema import Bytes
from dataserver_client.common.text import without_secrets
from dataserver_client.errors import (
    DataChangedError,
    DataServerError,
    DatasetError,
    ReadError,
    UsageError,
)

log = logging.getLogger("dataserver")

T = TypeVar("T")

_DEADLINE_S = 60.0
_FIRST_CONTACT_S = 3.0  # An endpoint that has never answered is more likely mistyped than down.
_LONGEST_PAUSE_S = 4.0
# These parameters sign a URL. The others may say which object it is.
_SIGNING = re.compile(
    r"(x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id"
    r"|sig|s[eprtv]|spr|sip|srt|ss|sk\w+)=",
    re.IGNORECASE,
)


@dataclass(frozen=True, repr=False)
class RemoteObject:
    """One version of an object."""

    bucket: "BucketClient"
    key: str
    size: int
    tag: str  # It is the ETag, or else empty.
    modified: int  # In seconds. It is 0 if there is a tag.

    @property
    def name(self) -> str:
        return self.bucket.url_of(self.key)

    @property
    def version(self) -> tuple[int, str, int]:
        return self.size, self.tag, self.modified

    @property
    def has_version(self) -> bool:
        """Whether a replacement of the same size would show."""
        return bool(self.tag or self.modified)

    @functools.cached_property
    def identity(self) -> str:
        """A digest of the object and its version, which does not depend on the credentials."""
        parts = self.bucket.identity, self.key, self.version
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]

    def changed_error(self) -> DataChangedError:
        return DataChangedError(
            f"{self.name} was replaced or removed while in use; open the dataset again"
        )


class BucketClient:
    """A bucket, or a web server with the password and the query of its URLs. Thread-safe."""

    def __init__(self, root: str, variables: Variables) -> None:
        self.root = title_of(root)
        self._deadline_s = _deadline(variables)
        self._answered = False
        self._lock = threading.Lock()
        url = urlsplit(root)
        self.is_web, self._name = url.scheme.startswith("http"), url.netloc.rpartition("@")[2]
        self._options: dict[str, Any] = {
            "allow_http": True,
            "connect_timeout": timedelta(seconds=self._deadline_s / 12),
            "read_timeout": timedelta(seconds=self._deadline_s / 6),
            "timeout": timedelta(seconds=self._deadline_s * 4),  # This ends a body that trickles.
            "pool_idle_timeout": timedelta(seconds=10),
            "http1_only": True,  # HTTP/2 would put all requests on one connection.
        }
        if self.is_web:
            self._name = url._replace(netloc=self._name).geturl()
            self._login = Login(
                "HTTPStore", {}, "", "Check the URL, whose signature may have expired"
            )
            if url.username is not None:
                pair = f"{unquote(url.username)}:{unquote(url.password or '')}".encode()
                basic = f"Basic {base64.b64encode(pair).decode()}"
                self._options["default_headers"] = {"authorization": basic}
        elif "@" in url.netloc or url.query:
            raise UsageError(
                f"{without_secrets(root)} is given with a key or a token. Leave that out, and "
                "put credentials in the environment"
            )
        else:
            self._login = find_login(url.scheme, variables)
        names = ("AWS_CA_BUNDLE",) * (url.scheme == "s3") + ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")
        bundle = next(filter(None, map(variables.get, names)), self._login.ca_bundle)
        with suppress(OSError):
            self._options |= {"root_certificate": Path(bundle).read_bytes()} if bundle else {}
        unsigned = [part for part in url.query.split("&") if not _SIGNING.match(part)]
        # A server may give each user something else under one URL.
        parts = self.root, without_secrets(self._login.endpoint), url.username, unsigned
        self.identity = hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
        self.access = hashlib.sha256(ascii((root, self._login.config)).encode()).digest()
        self._store = self._connect()

    def url_of(self, key: str) -> str:
        return f"{self.root}/{key}" if key else self.root

    def stat(self, key: str, optional: bool = False) -> RemoteObject | None:
        """Return the object, or None. If it is `optional`, a refusal is a PermissionError."""

        def first_byte() -> Any:
            # A presigned URL allows no HEAD, and the reply to one does not say why it is refused.
            reply = self._store.get(key, options={"range": (0, 1)})
            meta = reply.meta
            reply.bytes()  # The connection can be used again only after this.
            return meta

        if not key and not self.is_web:
            return None
        try:
            try:
                return self._object(key, self._retrying(key, first_byte))
            except StoreFailure as failure:
                if failure.status != 416 and not failure.of_ranges:
                    raise
                meta = self._retrying(key, lambda: self._store.get(key).meta)
                if meta["size"]:
                    raise
                return self._object(key, meta)
        except StoreFailure as failure:
            if failure.status == 404 and not failure.names_no_bucket:
                return None
            if optional and failure.status in (400, 401, 403):
                raise PermissionError(errno.EACCES, str(failure), self.url_of(key)) from None
            raise self._explained(key, failure, DatasetError) from None

    def has_changed(self, target: RemoteObject) -> bool:
        """Ask the store once. If it does not answer, the object counts as unchanged."""
        try:
            try:
                meta = self._store.head(target.key)
            except Exception:  # A presigned URL allows no HEAD.
                meta = self._store.get(target.key, options={"range": (0, 1)}).meta
        except Exception as error:
            return isinstance(error, FileNotFoundError)
        return self._object(target.key, meta).version != target.version

    def below(self, prefix: str, after: str | None = None) -> Iterator[RemoteObject]:
        """Yield the objects below a folder, at any depth. Most stores sort them by key."""
        pages: Any = None
        seen: set[str] = set()

        def next_page() -> Any:
            nonlocal pages
            current, pages = pages, None  # After a failure, the listing starts again.
            current = current or self._store.list(prefix or None, offset=after, chunk_size=1000)
            page = next(current, None)
            pages = current
            return page

        while page := self._listing(prefix, next_page):
            yield from (self._object(x["path"], x) for x in page if x["path"] not in seen)
            seen.update(meta["path"] for meta in page)

    def inside(self, prefix: str) -> list[RemoteObject]:
        """Return the objects that lie directly in a folder."""
        found = self._listing(prefix, lambda: self._store.list_with_delimiter(prefix or None))
        return [self._object(meta["path"], meta) for meta in found["objects"]]

    def _listing(self, prefix: str, call: Callable[[], T]) -> T:
        if self.is_web:
            raise DatasetError(
                f"{self.url_of(prefix)} cannot be listed, since it is on a web server. Name its "
                "files in a list, or by a pattern such as train-{000..127}.tar"
            )
        try:
            return self._retrying(prefix, call)
        except StoreFailure as failure:
            raise self._explained(prefix, failure, DatasetError) from None

    def get(self, target: RemoteObject, start: int, stop: int) -> Bytes:
        """Return these bytes of exactly this version."""
        options: dict[str, Any] = {"range": (start, stop)}
        if target.tag and not target.tag.startswith("W/"):  # A weak tag never matches.
            options["if_match"] = target.tag

        def request() -> Bytes:
            reply = self._store.get(target.key, options=options)
            # Some servers ignore the condition.
            if self._object(target.key, reply.meta).version != target.version:
                raise target.changed_error()
            return np.frombuffer(reply.bytes(), np.uint8)

        try:
            content = self._retrying(target.key, request)
        except StoreFailure as failure:
            if failure.status in (404, 412, 416):
                raise target.changed_error() from None
            raise self._explained(target.key, failure, ReadError) from None
        if len(content) != stop - start:
            raise ReadError(
                f"{target.name} gave {len(content):,} bytes where {stop - start:,} were asked for. "
                "Check the server, and any proxy in front of it"
            )
        return content

    def _object(self, key: str, meta: Any) -> RemoteObject:
        tag = meta["e_tag"] or ""
        if tag and not self.is_web and not tag.endswith('"'):  # Azure's listings lack the quotes.
            tag = f'"{tag}"'
        modified = 0 if tag else int(meta["last_modified"].timestamp())
        return RemoteObject(self, key, meta["size"], tag, modified)

    def _connect(self) -> Any:
        try:
            import obstore.store
        except ImportError:
            raise DatasetError(
                f"reading {self.root} needs obstore. Install the extra `cloud`, as in `pip "
                "install '.[cloud]'` in dataserver's folder"
            ) from None
        login = self._login
        # obstore's own retries are quick ones. They resume a cut body, and a listing at its page.
        pauses = {"init_backoff": timedelta(seconds=0.02), "max_backoff": timedelta(seconds=0.5)}
        retries = {"max_retries": 5, "retry_timeout": timedelta(seconds=self._deadline_s / 4)}
        arguments = {
            "client_options": self._options,
            "retry_config": {**retries, "backoff": {**pauses, "base": 2}},
            **({} if self.is_web else {"config": login.config}),
            **({"credential_provider": login.provider} if login.provider else {}),
        }
        try:
            return getattr(obstore.store, login.store_class)(self._name, **arguments)
        except Exception as error:
            # The message may quote a key that cannot be parsed.
            raise DatasetError(
                f"the address or the credentials of {self.root} are malformed or missing "
                f"({type(error).__name__}). {login.advice}"
            ) from None

    def _retrying(self, key: str, call: Callable[[], T]) -> T:
        """Raise ReadError at the deadline, and StoreFailure at once for a permanent failure."""
        began, pause_s = time.monotonic(), 0.1
        while True:
            store = self._store
            try:
                result = call()
            except DataServerError:
                raise
            except Exception as error:
                failure = StoreFailure(error, set(self._login.secrets))
            else:
                self._answered = True
                return result
            if self._reconnected(store, failure):
                continue
            if not failure.is_temporary or (failure.of_login and not self._answered):
                raise failure
            waited_s = time.monotonic() - began
            reached = self._answered or failure.status or not re.search("refused|dns", str(failure))
            if waited_s > (
                self._deadline_s if reached else min(_FIRST_CONTACT_S, self._deadline_s)
            ):
                where = f" at {self._login.endpoint}" if "://" in self._login.endpoint else ""
                raise ReadError(
                    f"reading {self.url_of(key)}{where} has failed for {waited_s:.0f} s: "
                    f"{failure}. Check the address and the network, or raise "
                    "DATASERVER_STORAGE_TIMEOUT"
                )
            log.debug("reading %s failed (%s); trying again", self.url_of(key), failure)
            time.sleep(random.uniform(pause_s / 2, pause_s))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S, self._deadline_s / 10)

    def _reconnected(self, store: Any, failure: StoreFailure) -> bool:
        """Try the bucket's own region or the machine's identity, if the failure asks for that."""
        login = self._login
        with self._lock:
            if store is not self._store:
                return True
            if login.has_identity and failure.status in (401, 403, 404, 409) and not self._answered:
                login.has_identity = False
                del login.config["skip_signature"]
            elif login.store_class == "S3Store" and (
                "redirect without" in str(failure) or failure.code == "AuthorizationHeaderMalformed"
            ):
                region = self._region()
                if not region or region == login.config["region"] or self._answered:
                    return False
                login.config["region"] = region
            else:
                return False
            self._store = self._connect()
            return True

    def _region(self) -> str | None:
        """S3 names a bucket's region in a header of any reply, which obstore does not pass on."""
        import http.client

        url = urlsplit(self._login.endpoint or "https://s3.amazonaws.com")
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        connection = kind(url.hostname or "", url.port, timeout=self._deadline_s / 6)
        try:
            connection.request("HEAD", f"{url.path}/{self._name}")
            return connection.getresponse().getheader("x-amz-bucket-region")
        except (OSError, http.client.HTTPException):
            return None
        finally:
            connection.close()

    def _explained(self, key: str, failure: StoreFailure, kind: type[DatasetError]) -> DatasetError:
        url = self.url_of(key)
        if failure.of_login:
            return kind(f"signing in to {self.root} failed: {failure}. {self._login.advice}")
        if failure.status == 404:
            where = f" at {self._login.endpoint}" if self._login.endpoint else ""
            return kind(f"the bucket {self.root} does not exist{where}; check its name")
        if failure.status in (400, 401, 403):
            return kind(f"access to {url} is denied ({failure}). {self._login.advice}")
        if failure.of_ranges:
            return kind(f"the server of {url} does not serve ranges of a file; download it first")
        return kind(f"cannot read {url}: {failure}")


def _deadline(variables: Variables) -> float:
    text = variables.get("DATASERVER_STORAGE_TIMEOUT") or _DEADLINE_S
    with suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise UsageError(f"DATASERVER_STORAGE_TIMEOUT must be a number of seconds, not {text!r}")


def split_url(url: str) -> tuple[str, str]:
    """Return the root that a BucketClient takes, and the key within that."""
    scheme, _, rest = url.partition("://")
    host, _, key = rest.partition("/")
    if not scheme.lower().startswith("http"):
        if without_secrets(url) != url:
            return url, ""  # BucketClient refuses it.
        return f"{scheme.lower()}://{host}", key.rstrip("/")
    path = re.split("[?#]", key)[0]
    # obstore would spell these paths differently, so each is a store of its own.
    if not re.fullmatch(r"([\w.~=+,@-]+/)*[\w.~=+,@-]+", path) or "./" in path:
        return url, ""
    return web_origin(url), path


def web_origin(url: str) -> str:
    """Return the URL without its path."""
    return urlsplit(url)._replace(path="", fragment="").geturl()
