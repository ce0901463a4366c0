"""The environment variables that say how to reach object storage."""

import os
from collections.abc import Mapping

# obstore itself reads the variables with these beginnings, from the process that it runs in.
STORE_VARIABLES = (
    *("AWS_", "GOOGLE_", "AZURE_", "SERVICE_ACCOUNT", "IDENTITY_ENDPOINT"),
    *("CLOUDSDK_CONFIG", "NO_GCE_CHECK", "STORAGE_EMULATOR_HOST", "DATASERVER_STORAGE_TIMEOUT"),
)
_AWS_LOGIN = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE")
_OTHER_VARIABLES = ("HOME", "PATH", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")


def storage_variables(own: Mapping[str, str] | None) -> dict[str, str]:
    """Return this process's variables, overridden by a dataset's own."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(STORE_VARIABLES) or name in _OTHER_VARIABLES
    }
    own = own or {}
    if "AWS_PROFILE" in own or "AWS_ACCESS_KEY_ID" in own:  # Two logins must not be mixed.
        variables = {name: x for name, x in variables.items() if name not in _AWS_LOGIN}
    return {**variables, **own}
