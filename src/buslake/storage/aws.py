"""The settings for S3. obstore reads no profile and no single sign-on, so AWS's own library does."""

import os
from datetime import timedelta
from typing import Any

from botocore.configprovider import ConfiguredEndpointProvider
from botocore.exceptions import BotoCoreError
from botocore.session import Session

from buslake.errors import SettingsError


def is_anonymous() -> bool:
    return os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y")


def address(session: Session) -> dict[str, str]:
    """The endpoint and the region, where they are set: by the environment, or else by the profile."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT")
    if not endpoint and not session.get_config_variable("ignore_configured_endpoint_urls"):
        profile = session.get_scoped_config()
        endpoint = ConfiguredEndpointProvider(session.full_config, profile, "s3").provide()
    region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
    return {name: value for name, value in (("endpoint", endpoint), ("region", region)) if value}


def store_options(root: str) -> dict[str, Any]:
    """The arguments that obstore needs for S3, beyond those for every cloud."""
    session = Session()
    try:
        # A bulk delete's reply echoes the key, which obstore may take for an error.
        options: dict[str, Any] = {"config": {"disable_bulk_delete": True, **address(session)}}
        if "AWS_ACCESS_KEY_ID" in os.environ or is_anonymous():
            return options
        if session.get_credentials() is None:
            raise SettingsError(
                f"{root}: no AWS credentials were found; set AWS_PROFILE or AWS_ACCESS_KEY_ID"
            )
    except BotoCoreError as error:
        raise SettingsError(f"{root}: the AWS settings cannot be used: {error}") from None
    from obstore.auth.boto3 import Boto3CredentialProvider

    return options | {"credential_provider": Boto3CredentialProvider(session, ttl=timedelta(minutes=5))}
