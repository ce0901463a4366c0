"""A user's CURVE key pair, kept as a ZeroMQ certificate, and public keys as text."""

import base64
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import zmq
from zmq.utils import z85

from dataserver_client.common.text_files import read_text
from dataserver_client.errors import AccessError, UsageError

_TEXT = re.compile(r"[a-z2-7]{51}[aq]")
_ENTRY = re.compile(r"""^\s*(public|secret)-key\s*=\s*["']?([^\s"']+)""", re.MULTILINE)
_MOST_BYTES = 64 << 10
_CERTIFICATE = """\
#   ZeroMQ CURVE secret certificate, made by `dataserver keys`. Give this file to nobody.
metadata
curve
    public-key = "{}"
    secret-key = "{}"
"""


@dataclass(frozen=True)
class KeyPair:
    public: bytes
    secret: bytes = field(repr=False)


def key_text(key: bytes) -> str:
    """The key in base 32. ZeroMQ's Z85 is full of characters that shells and URLs act on."""
    return base64.b32encode(key).decode().rstrip("=").lower()


def public_key(text: str) -> bytes:
    text = text.strip().lower()
    if not _TEXT.fullmatch(text):  # not shown, since it might be a secret one
        raise UsageError("a public key is the 52 letters and digits that `dataserver keys` prints")
    return base64.b32decode(text.upper() + "====")


def key_file() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    named = os.environ.get("DATASERVER_KEY") or f"{folder}/dataserver/id.key_secret"
    return Path(os.path.expanduser(named))


def create(path: Path) -> bool:
    """Write a new pair, private from the first moment. False if the file exists."""
    if os.path.lexists(path):
        return False
    content = _CERTIFICATE.format(*(key.decode() for key in zmq.curve_keypair()))
    try:
        os.makedirs(path.parent, 0o700, exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with os.fdopen(descriptor, "w") as file:
                file.write(content)
        except OSError:
            path.unlink()
            raise
    except OSError as error:
        if os.path.lexists(path):  # another process was quicker
            return False
        raise AccessError(
            f"cannot write the key file {path}: {error.strerror}. Name another in DATASERVER_KEY"
        ) from None
    return True


def load(path: Path) -> KeyPair:
    try:
        text = read_text(path, size=_MOST_BYTES).text
    except OSError as error:
        raise AccessError(
            f"cannot read your key file {path}: {error.strerror}. Make one with `dataserver keys` "
            "and give what it prints to the daemon's owner, or name yours in DATASERVER_KEY"
        ) from None
    entries = {kind: key.encode() for kind, key in _ENTRY.findall(text)}
    secret = entries.get("secret", b"")
    try:
        public = zmq.curve_public(secret) if len(secret) == 40 else None
    except zmq.ZMQError:
        public = None
    if public is None or entries.get("public", public) != public:
        raise AccessError(
            f"{path} is damaged, or is not a ZeroMQ certificate with a secret-key. Restore it, or "
            "move it away and make another with `dataserver keys`"
        )
    return KeyPair(z85.decode(public), z85.decode(secret))


def is_exposed(path: Path) -> bool:
    return bool(path.stat().st_mode & 0o077)
