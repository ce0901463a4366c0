"""The environment variables that say how to reach object storage."""

import os
from collections.abc import Mapping
from typing import Any

# obstore itself reads the variables with these beginnings, from the process that it runs in.
STORE_VARIABLES = (
    *("AWS_", "GOOGLE_", "AZURE_", "SERVICE_ACCOUNT", "IDENTITY_ENDPOINT"),
    *("CLOUDSDK_CONFIG", "NO_GCE_CHECK", "STORAGE_EMULATOR_HOST", "DATASERVER_STORAGE_TIMEOUT"),
)
_AWS_LOGIN = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE")
_OTHER_VARIABLES = ("HOME", "PATH", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")


class StorageVariables(dict[str, str]):
    """This process's storage variables. Unpickling reads them again, so no pickle has secrets."""

    def __init__(self) -> None:
        for name, value in os.environ.items():
            if name.startswith(STORE_VARIABLES) or name in _OTHER_VARIABLES:
                self[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return StorageVariables, ()


def overridden(variables: Mapping[str, str], own: Mapping[str, str] | None) -> dict[str, str]:
    own = own or {}
    if "AWS_PROFILE" in own or "AWS_ACCESS_KEY_ID" in own:  # Two logins must not be mixed.
        variables = {name: x for name, x in variables.items() if name not in _AWS_LOGIN}
    return {**variables, **own}
