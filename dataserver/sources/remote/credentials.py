"""Finds each kind of store's endpoint and credentials in a set of environment variables."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dataserver_client.common.storage_env import STORE_VARIABLES
from dataserver_client.errors import DatasetError

Variables = Mapping[str, str]

_LOOKUP_TIMEOUT_S = 60.0
# A session token in a file has no known expiry, but the file is rewritten.
_RENEWED_AFTER_S = 900.0
_AZURE_CREDENTIALS = {
    "account_key": ("STORAGE_ACCOUNT_KEY", "STORAGE_ACCESS_KEY", "STORAGE_KEY"),
    "sas_key": ("STORAGE_SAS_TOKEN", "STORAGE_SAS_KEY"),
    "token": ("STORAGE_TOKEN",),
    "client_secret": ("CLIENT_SECRET", "STORAGE_CLIENT_SECRET"),
    "federated_token_file": ("FEDERATED_TOKEN_FILE",),
    "use_azure_cli": ("USE_AZURE_CLI",),
}
_AZURE_SETTINGS = {
    "account_name": ("STORAGE_ACCOUNT_NAME", "STORAGE_ACCOUNT"),
    "endpoint": ("STORAGE_ENDPOINT", "ENDPOINT"),
    "client_id": ("CLIENT_ID", "STORAGE_CLIENT_ID"),
    "tenant_id": ("TENANT_ID", "STORAGE_TENANT_ID"),
    "authority_host": ("AUTHORITY_HOST",),
    "msi_endpoint": ("MSI_ENDPOINT",),
}
_CONNECTION_STRING = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}


@dataclass(repr=False)
class Login:
    """What obstore needs to reach one bucket."""

    store_class: str
    config: dict[str, Any]
    endpoint: str  # It tells apart buckets of the same name.
    advice: str  # It says what to check when access is refused.
    provider: Callable[[], dict[str, Any]] | None = None
    ca_bundle: str | None = None
    # Whether to ask for the machine's own identity once an unsigned request has been refused.
    has_identity: bool = False
    secrets: set[str] = field(default_factory=set)


def find_login(scheme: str, variables: Variables) -> Login:
    login = {"s3": _s3, "gs": _google, "az": _azure}[scheme](variables)
    for name, value in login.config.items():
        if any(word in name for word in ("key", "secret", "token")):
            login.secrets.add(value)
    return login


def _first(variables: Variables, *names: str) -> str | None:
    return next(filter(None, map(variables.get, names)), None)


def _is_on(variables: Variables, name: str) -> bool:
    return variables.get(name, "").lower() in ("1", "true", "yes", "on")


def _given(**config: Any) -> dict[str, Any]:
    return {name: value for name, value in config.items() if value}


def _home(variables: Variables) -> Path:
    return Path(variables.get("HOME") or os.path.expanduser("~"))


def _s3(variables: Variables) -> Login:
    unsigned = _is_on(variables, "AWS_SKIP_SIGNATURE") or _is_on(variables, "AWS_NO_SIGN_REQUEST")
    found: dict[str, Any] = {
        "key": variables.get("AWS_ACCESS_KEY_ID"),
        "secret": variables.get("AWS_SECRET_ACCESS_KEY"),
        "token": variables.get("AWS_SESSION_TOKEN"),
    }
    in_variables = found["key"] and found["secret"]
    config_file = variables.get("AWS_CONFIG_FILE") or _home(variables) / ".aws" / "config"
    if os.path.exists(config_file) or not (in_variables or unsigned):
        found = _ask_botocore(
            {**variables, "AWS_EC2_METADATA_DISABLED": "true"} if unsigned else variables
        )
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    endpoint = (_first(variables, *names) or found.get("endpoint") or "").rstrip("/")
    region = _first(variables, "AWS_REGION", "AWS_DEFAULT_REGION") or found.get("region")
    config = _given(
        endpoint=endpoint,
        region=region or "us-east-1",
        request_payer=variables.get("AWS_REQUEST_PAYER"),
        virtual_hosted_style_request=found.get("addressing") == "virtual",
    )
    advice = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and the region"
    login = Login("S3Store", config, endpoint, advice, ca_bundle=found.get("ca_bundle"))
    if unsigned or not found.get("key"):
        config["skip_signature"] = True
        login.advice = f"No credentials were {'sent' if unsigned else 'found'}. {advice}"
    elif in_variables or not (found.get("token") or found.get("expires")):
        config |= _given(
            access_key_id=found["key"], secret_access_key=found["secret"], token=found["token"]
        )
    else:
        login.provider = _renewing(found, variables, login.secrets)
    return login


def _renewing(
    first: dict[str, Any], variables: Variables, secrets: set[str]
) -> Callable[[], dict[str, Any]]:
    """obstore calls the result whenever the credentials that it has are about to expire."""

    def end_of(found: dict[str, Any]) -> float:
        return float(found.get("expires") or time.time() + _RENEWED_AFTER_S)

    found, asked_at, ends_at = first, time.time(), end_of(first)

    def provide() -> dict[str, Any]:
        nonlocal found, asked_at, ends_at
        if time.time() > (asked_at + ends_at) / 2:
            renewed = _ask_botocore(variables)
            if renewed.get("key"):
                found, asked_at, ends_at = renewed, time.time(), end_of(renewed)
        secrets.update(filter(None, (found["key"], found["secret"], found["token"])))
        return {
            "access_key_id": found["key"],
            "secret_access_key": found["secret"],
            "token": found["token"],
            "expires_at": datetime.fromtimestamp(ends_at, UTC),
        }

    return provide


def _ask_botocore(variables: Variables) -> dict[str, Any]:
    others = {k: v for k, v in os.environ.items() if not k.startswith(STORE_VARIABLES)}
    program = [sys.executable, "-P", str(Path(__file__).with_name("aws_profile.py"))]
    try:
        output = subprocess.run(
            program,
            env={**others, **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_LOOKUP_TIMEOUT_S,
        ).stdout
        found: dict[str, Any] = json.loads(output)
    except subprocess.TimeoutExpired:
        found = {"error": f"the search took over {_LOOKUP_TIMEOUT_S:g} s"}
    except (OSError, ValueError) as error:
        found = {"error": f"the search failed with {type(error).__name__}"}
    if "error" in found:
        raise DatasetError(
            f"cannot get AWS credentials: {found['error'].rstrip('.')}. Check "
            "AWS_PROFILE and the files in ~/.aws"
        )
    return found


def _google(variables: Variables) -> Login:
    endpoint = (_first(variables, "GOOGLE_BASE_URL", "STORAGE_EMULATOR_HOST") or "").rstrip("/")
    if endpoint and "://" not in endpoint:
        endpoint = f"http://{endpoint}"
    folder = variables.get("CLOUDSDK_CONFIG") or _home(variables) / ".config" / "gcloud"
    usual = os.path.join(folder, "application_default_credentials.json")
    credentials = _given(
        service_account=_first(variables, "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH"),
        service_account_key=variables.get("GOOGLE_SERVICE_ACCOUNT_KEY"),
        bearer_token=variables.get("GOOGLE_BEARER_TOKEN"),
    ) or _given(
        application_credentials=variables.get("GOOGLE_APPLICATION_CREDENTIALS")
        or (os.path.exists(usual) and usual)
    )
    advice = "Check GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`"
    login = Login("GCSStore", _given(base_url=endpoint), endpoint, advice)
    unsigned = _is_on(variables, "GOOGLE_SKIP_SIGNATURE")
    may_look_up = not (unsigned or endpoint or _is_on(variables, "NO_GCE_CHECK"))
    return _signed(login, {} if unsigned else credentials, may_look_up)


def _azure(variables: Variables) -> Login:
    def read(table: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
        full = {key: [f"AZURE_{name}" for name in names] for key, names in table.items()}
        return _given(**{key: _first(variables, *names) for key, names in full.items()})

    config, credentials = read(_AZURE_SETTINGS), read(_AZURE_CREDENTIALS)
    for part in variables.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";"):
        name, _, value = part.partition("=")
        if key := _CONNECTION_STRING.get(name.strip()):
            (credentials if key in _AZURE_CREDENTIALS else config).setdefault(key, value.strip())
    if "account_name" not in config:
        raise DatasetError(
            "an az:// URL names only the container. Set AZURE_STORAGE_ACCOUNT_NAME, or "
            "AZURE_STORAGE_CONNECTION_STRING"
        )
    advice = "Check AZURE_STORAGE_ACCOUNT_KEY, AZURE_STORAGE_SAS_TOKEN or the identity's role"
    login = Login("AzureStore", config, config.get("endpoint") or config["account_name"], advice)
    unsigned = _is_on(variables, "AZURE_SKIP_SIGNATURE")
    return _signed(login, {} if unsigned else credentials, not (unsigned or "endpoint" in config))


def _signed(login: Login, credentials: dict[str, Any], may_look_up: bool) -> Login:
    login.config |= credentials or {"skip_signature": True}
    if not credentials:
        login.has_identity = may_look_up
        login.advice = f"No credentials were found. {login.advice}"
    return login
