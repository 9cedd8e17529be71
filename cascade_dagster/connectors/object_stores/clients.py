"""Makes obstore's client for a bucket. Each process takes its own credentials, so none travel in a task."""

from __future__ import annotations

import os
import threading
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

from cascade_dagster.common.errors import CascadeError, needing

S3 = "s3://"
GOOGLE = "gs://"
AZURE = ("az://", "abfs://", "abfss://")
ATTEMPTS = 6

_VARIABLES = ("AWS_", "AZURE_", "AZURITE_", "GOOGLE_")
# botocore renews credentials ten minutes before they expire at the latest, so they are good for that long.
_CREDENTIALS_LIFETIME = timedelta(minutes=9)
_TIMEOUTS = {
    "timeout": timedelta(hours=1),
    "read_timeout": timedelta(minutes=1),
    "connect_timeout": timedelta(minutes=1),
}
_IN_CONNECTION_STRING = {
    "accountname": "azure_storage_account_name",
    "accountkey": "azure_storage_account_key",
    "blobendpoint": "azure_storage_endpoint",
    "sharedaccesssignature": "azure_storage_sas_key",
}

_lock = threading.Lock()  # A run's first requests come together, and must not each make a client.
_regions: dict[tuple[str, object], str] = {}
"""The region of each bucket that has turned out not to be in the configured one."""


def client_of(bucket: str) -> Any:
    """`bucket` is a URI without a key."""
    environment = _environment()
    with _lock:
        return _client(bucket, environment, _regions.get((bucket, environment)))


def find_region(bucket: str) -> None:
    """Asks S3 where the bucket is, for later clients. obstore does not follow S3 to another region, as boto3 does."""
    from botocore.exceptions import BotoCoreError, ClientError

    environment = _environment()
    with _lock:
        try:
            answer = _aws_session(environment).client("s3").head_bucket(Bucket=bucket.removeprefix(S3))
        except ClientError as refusal:  # It names the region too.
            answer = refusal.response
        except BotoCoreError as error:
            raise CascadeError(f"cannot reach {bucket}: {error}") from None
        if region := answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region"):
            _regions[bucket, environment] = region


def options(path: str) -> dict[str, str]:
    """Returns what another Rust library needs, beside the environment, to reach the same store."""
    if path.startswith(GOOGLE):
        return {}
    if path.startswith(S3):
        settings, address = {}, os.environ.get("AWS_ENDPOINT_URL", "")
    else:
        settings = _connection_settings(os.environ.get("AZURE_STORAGE_CONNECTION_STRING", ""))
        address = settings.get("azure_storage_endpoint", os.environ.get("AZURE_STORAGE_ENDPOINT", ""))
    return settings | ({"allow_http": "true"} if address.startswith("http:") else {})


def _environment() -> object:
    return tuple(sorted((name, os.environ.get(name)) for name in os.environ if name.startswith(_VARIABLES)))


@cache
def _client(bucket: str, environment: object, region: str | None) -> Any:
    extra = "s3" if bucket.startswith(S3) else "gcs" if bucket.startswith(GOOGLE) else "azure"
    with needing(extra, f"a {bucket.partition('/')[0]}// path"):
        import obstore.exceptions
        import obstore.store

        if bucket.startswith(S3):
            arguments = _s3_arguments(bucket, environment, region)
        else:
            settings = options(bucket)
            allows_http = bool(settings.pop("allow_http", None))
            arguments = {
                "config": settings,
                "client_options": _TIMEOUTS | ({"allow_http": True} if allows_http else {}),
            }
    retries: Any = {"max_retries": ATTEMPTS - 1, "retry_timeout": timedelta(minutes=3)}
    try:
        return obstore.store.from_url(bucket, retry_config=retries, **arguments)
    except (obstore.exceptions.BaseError, ValueError) as error:
        raise CascadeError(f"cannot use {bucket}: {str(error).splitlines()[0]}") from None


@cache
def _aws_session(environment: object) -> Any:
    import boto3

    return boto3.Session()


def _s3_arguments(bucket: str, environment: object, region: str | None) -> dict[str, Any]:
    """Returns the credentials, address and certificates that boto3 would use, by its variables and its profiles."""
    from botocore.exceptions import BotoCoreError, ClientError
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        session = _aws_session(environment)
        if session.get_credentials() is None:
            raise CascadeError(f"cannot reach {bucket}: Unable to locate credentials")
        provider = Boto3CredentialProvider(session, ttl=_CREDENTIALS_LIFETIME)
        provider()  # A role that cannot be assumed fails here, with its cause.
        resolved = session.client("s3", region_name=region).meta
    except (BotoCoreError, ClientError) as error:
        raise CascadeError(f"cannot reach {bucket}: {error}") from None
    provider.config = {}
    scheme, _, host = resolved.endpoint_url.rstrip("/").partition("://")
    name = bucket.removeprefix(S3)
    style = (resolved.config.s3 or {}).get("addressing_style", "auto")
    # No certificate of AWS covers a bucket with a dot in its name.
    is_in_host = style == "virtual" or (style == "auto" and host.endswith(".amazonaws.com") and "." not in name)
    is_in_host &= "AWS_ENDPOINT_URL_S3" not in os.environ  # obstore prefers that to the endpoint that it is given.
    config = {
        "region": "us-east-1" if resolved.region_name == "aws-global" else resolved.region_name,
        "endpoint": f"{scheme}://{name}.{host}" if is_in_host else f"{scheme}://{host}",
        "virtual_hosted_style_request": is_in_host,
    }
    client_options: dict[str, Any] = _TIMEOUTS | {"allow_http": scheme == "http"}
    if certificates := session._session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE"):
        client_options["root_certificate"] = Path(certificates).read_bytes()
    return {"config": config, "client_options": client_options, "credential_provider": provider}


def _connection_settings(connection_string: str) -> dict[str, str]:
    """Returns them under obstore's names. As for Azure's own clients, the case of a name does not matter."""
    pairs = (part.strip().partition("=") for part in connection_string.split(";"))
    given = {name.lower(): value for name, _, value in pairs}
    if "endpointsuffix" in given and "accountname" in given:
        protocol = given.get("defaultendpointsprotocol", "https").lower()
        given.setdefault("blobendpoint", f"{protocol}://{given['accountname']}.blob.{given['endpointsuffix']}")
    return {setting: given[name] for name, setting in _IN_CONNECTION_STRING.items() if name in given}
