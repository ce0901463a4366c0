"""A loopback server that serves a folder as S3, Google Cloud Storage, Azure and HTTP do.

Each sub-folder is a bucket. It checks no signature, and adds latency and faults on demand.
"""

import email.utils
import os
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

KEY, SECRET = "dummykey", "dummysecret"
AZURE_KEY = "ZHVtbXlhenVyZWtleQ=="
_PAGE_OF_NAMES = 1000


def isolate(environment, home, endpoint):
    """Give every store dummy keys and this endpoint, and switch all other look-ups off."""
    for name in list(environment):
        if re.match(r"(?i)aws_|google_|azure_|gce_|service_account|identity_|\w*_proxy$", name):
            del environment[name]
    environment.update(
        HOME=str(home),
        AWS_ENDPOINT_URL=endpoint,
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_REGION="us-east-1",
        AWS_CONFIG_FILE=f"{home}/aws-config",
        AWS_SHARED_CREDENTIALS_FILE=f"{home}/aws-credentials",
        AWS_EC2_METADATA_DISABLED="true",
        BOTO_CONFIG=f"{home}/boto",
        STORAGE_EMULATOR_HOST=endpoint,
        GOOGLE_BEARER_TOKEN="dummytoken",
        CLOUDSDK_CONFIG=f"{home}/gcloud",
        NO_GCE_CHECK="true",
        AZURE_STORAGE_ENDPOINT=endpoint,  # With an endpoint, no managed identity is asked for.
        AZURE_STORAGE_ACCOUNT_NAME="dummy",
        AZURE_STORAGE_ACCOUNT_KEY=AZURE_KEY,
    )


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: dict

    @property
    def lists(self):
        return "list-type" in self.query or self.query.get("comp") == "list"


class ObjectServer(ThreadingHTTPServer):
    """`fault(request)` may return a status, or one of the words that `_Handler` looks for."""

    request_queue_size = 512

    def __init__(self, root, latency_s=0.0, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.latency_s = Path(root), latency_s
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.fault = lambda request: None
        self.region = None
        self.requests, self.sent = [], []
        self.active = self.most_active = 0
        self.lock, self.closing = threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def forget(self):
        self.requests, self.sent, self.most_active = [], [], 0

    def handle_error(self, request, client_address):
        """Clients hang up on stalls, and daemons are killed."""

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()


def _etag(status):
    return f'"{status.st_ino:x}-{status.st_mtime_ns:x}-{status.st_size:x}"'


def _date(status):
    return email.utils.formatdate(status.st_mtime, usegmt=True)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, unquote(url.path)[1:], dict(parse_qsl(url.query)), headers)
        with server.lock:
            server.requests.append(request)
            fault = server.fault(request)
            server.active += 1
            server.most_active = max(server.most_active, server.active)
        time.sleep(server.latency_s)
        with server.lock:
            server.active -= 1
        if server.region and f"/{server.region}/" not in headers.get("authorization", ""):
            self._reply(301, headers={"x-amz-bucket-region": server.region})
        elif isinstance(fault, int):  # Real stores quote the request in their errors too.
            self._error(fault, "SlowDown" if fault == 503 else "Refused", f"{self.path} {headers}")
        elif fault in ("hang up", "silence"):
            server.closing.wait(60 * (fault == "silence"))
            self.close_connection = True
        elif not (server.root / request.path.partition("/")[0]).is_dir():
            self._error(404, "NoSuchBucket")
        elif request.lists:
            self._list(request)
        else:
            self._object(request, fault)

    do_HEAD = do_GET

    def _reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def _error(self, status, code, text=""):
        body = f"<Error><Code>{code}</Code><Message>{escape(text)}</Message></Error>"
        self._reply(status, body.encode())

    def _object(self, request, fault):
        path = self.server.root / request.path
        if not path.is_file():
            return self._error(404, "NoSuchKey")
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            headers = {"ETag": _etag(status), "Last-Modified": _date(status)}
            if fault == "weak tag":
                headers["ETag"] = "W/" + headers["ETag"]
            elif fault == "no tag":
                del headers["ETag"]
            wanted = request.headers.get("if-match")
            if (
                wanted
                and fault != "no conditions"
                and f'"{wanted.strip(chr(34))}"' != headers.get("ETag")
            ):
                return self._error(412, "PreconditionFailed")
            start, stop, code = 0, status.st_size, 200
            asked = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))
            if asked and fault != "no ranges":
                start, stop, code = int(asked[1]), min(int(asked[2] or stop) + 1, stop), 206
                if start >= stop:
                    return self._error(416, "InvalidRange")
                headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
            self._reply(code, headers={**headers, "Content-Length": stop - start})
            count = (stop - start) // 2 if fault in ("cut", "stall") else stop - start
            if self.command == "GET" and count:
                self.server.sent.append(count)
                self.connection.sendfile(file, start, count)
        if fault in ("cut", "stall"):
            self.server.closing.wait(60 * (fault == "stall"))
            self.close_connection = True
        return None

    def _list(self, request):
        query, bucket = request.query, self.server.root / request.path.strip("/")
        prefix, azure = query.get("prefix", ""), "comp" in query
        after = (
            query.get("continuation-token") or query.get("marker") or query.get("start-after", "")
        )
        names = sorted(
            name
            for folder, _, files in os.walk(bucket / prefix.rpartition("/")[0])
            for file in files
            if (name := f"{folder}/{file}"[len(str(bucket)) + 1 :]).startswith(prefix)
        )
        if "delimiter" in query:
            names = sorted({prefix + re.sub("/.*", "/", name[len(prefix) :]) for name in names})
        names = [name for name in names if name > after]
        page = names[:_PAGE_OF_NAMES]
        items = "".join((_blob if azure else _contents)(bucket, name) for name in page)
        more = escape(page[-1]) if len(page) < len(names) else ""
        if azure:
            body = f"<Blobs>{items}</Blobs>" + (more and f"<NextMarker>{more}</NextMarker>")
        else:
            body = items + (more and f"<NextContinuationToken>{more}</NextContinuationToken>")
        tag = "EnumerationResults" if azure else "ListBucketResult"
        self._reply(200, f"<{tag}>{body}</{tag}>".encode())


def _contents(bucket, name):
    if name.endswith("/"):
        return f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>"
    status = os.stat(f"{bucket}/{name}")
    when = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(status.st_mtime))
    return (
        f"<Contents><Key>{escape(name)}</Key><Size>{status.st_size}</Size>"
        f"<LastModified>{when}</LastModified><ETag>{_etag(status)}</ETag></Contents>"
    )


def _blob(bucket, name):
    if name.endswith("/"):
        return f"<BlobPrefix><Name>{escape(name)}</Name></BlobPrefix>"
    status = os.stat(f"{bucket}/{name}")
    return (
        f"<Blob><Name>{escape(name)}</Name><Properties><Last-Modified>{_date(status)}"
        f"</Last-Modified><Etag>{_etag(status)[1:-1]}</Etag><Content-Length>{status.st_size}"
        "</Content-Length><Content-Type>binary</Content-Type></Properties></Blob>"
    )
