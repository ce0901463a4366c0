"""Prints what botocore finds in AWS's files and services, as JSON.

botocore reads only its own process's environment, while a daemon serves trainers whose
environments differ. So this runs as a program, with the trainer's variables.
"""

import json
from typing import Any


def find() -> dict[str, Any]:
    import botocore.session

    session = botocore.session.Session()
    config = session.get_scoped_config()
    services = session.full_config.get("services", {}).get(config.get("services"), {})
    found = {
        "region": config.get("region"),
        "endpoint": services.get("s3", {}).get("endpoint_url") or config.get("endpoint_url"),
        "addressing": config.get("s3", {}).get("addressing_style"),
        "ca_bundle": config.get("ca_bundle"),
    }
    if credentials := session.get_credentials():
        frozen = credentials.get_frozen_credentials()
        expiry = getattr(credentials, "_expiry_time", None)
        found |= {"key": frozen.access_key, "secret": frozen.secret_key, "token": frozen.token}
        found["expires"] = expiry and expiry.timestamp()
    return found


def main() -> None:
    try:
        found = find()
    except ImportError:
        found = {
            "error": "botocore is missing. Install the extra `cloud`, as in "
            "`pip install '.[cloud]'` in dataserver's folder"
        }
    except Exception as error:
        # Other messages may quote a line of a file or a program's output, and so a secret.
        plain = type(error).__name__.startswith(
            ("Profile", "Partial", "Token", "Unauthorized", "SSO")
        )
        found = {"error": str(error) if plain else f"botocore raised {type(error).__name__}"}
    print(json.dumps(found))


if __name__ == "__main__":
    main()
