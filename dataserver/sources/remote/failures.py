"""Classifies obstore's errors, and removes the secrets from their messages."""

import re

from dataserver_client.common.text import without_secrets

_STATUS = re.compile(r"status code: (\d{3})( [A-Za-z ]+)?")
_CODE = re.compile(r"<Code>(\w{1,64})</Code>")
_TEMPORARY_STATUSES = (408, 429, 500, *range(502, 600))
_TEMPORARY_CODES = ("RequestTimeout", "SlowDown")


class StoreFailure(Exception):
    """One of obstore's errors, without the reply's body, which can quote the credentials."""

    def __init__(self, error: Exception, secrets: set[str]) -> None:
        head, _, causes = str(error).partition("\n\nDebug source:")
        status, code = _STATUS.search(head), _CODE.search(head)
        self.status, self.code = int(status[1]) if status else 0, code[1] if code else ""
        self.of_login = "token request" in head.lower() or "TokenRequest" in causes
        self.of_ranges = "non-partial" in head or "Range request not supported" in head
        if status:
            text = f"{status[1]}{status[2] or ''}".strip() + (f", {self.code}" if code else "")
            self.is_temporary = self.status in _TEMPORARY_STATUSES or self.code in _TEMPORARY_CODES
        else:
            text = head.rpartition(" - ")[2].partition("\n")[0]
            cause = re.search(
                r'message: "([\w ]+)"|(TimedOut|InvalidCertificate|dns error)', causes
            )
            text += f" ({cause[1] or cause[2]})" if cause else ""
            self.is_temporary = "HTTP error" in head and "InvalidCertificate" not in causes
        for secret in sorted(secrets, key=len, reverse=True):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "...", text)
        super().__init__(without_secrets(text)[:300])

    @property
    def names_no_bucket(self) -> bool:
        return self.code in ("NoSuchBucket", "ContainerNotFound")
