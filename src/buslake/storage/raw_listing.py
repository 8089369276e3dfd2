"""Lists keys exactly as they are stored, with each cloud's own library.

obstore is far quicker, but drops a whole page of a listing for one key that it cannot represent.
"""

import os
from collections.abc import Iterator

from buslake.storage.base import Entry
from buslake.storage.failures import failure


def list_s3(url: str, bucket: str, prefix: str) -> Iterator[Entry]:
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    from buslake.storage import aws

    session = Session()
    address = aws.address(session)
    config = Config(signature_version=UNSIGNED) if aws.is_anonymous() else None
    try:
        client = session.create_client(
            "s3", region_name=address.get("region"), endpoint_url=address.get("endpoint"), config=config
        )
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
            for item in page.get("Contents", ()):
                yield Entry(item["Key"], item["Size"], item["ETag"].strip('"'))
    except ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        raise failure(url, "list", status, error.response["Error"].get("Code", ""), str(error)) from error
    except BotoCoreError as error:
        raise OSError(f"{url}: {error}") from error


def list_azure(url: str, container: str, prefix: str) -> Iterator[Entry]:
    """Needs an account key or a SAS token, and raises NotImplementedError without one."""
    account = _azure_setting("ACCOUNT_NAME")
    key = _azure_setting("ACCOUNT_KEY", "ACCESS_KEY", "MASTER_KEY")
    token = _azure_setting("SAS_KEY", "SAS_TOKEN")
    if not account or not (key or token):
        raise NotImplementedError
    from azure.core.exceptions import AzureError, HttpResponseError
    from azure.storage.blob import ContainerClient

    endpoint = _azure_setting("ENDPOINT") or f"https://{account}.blob.core.windows.net"
    credential = {"account_name": account, "account_key": key} if key else token
    try:
        with ContainerClient(endpoint, container, credential, retry_total=0) as client:
            for blob in client.list_blobs(prefix):
                yield Entry(blob.name, blob.size, blob.etag.strip('"'))
    except HttpResponseError as error:
        code = getattr(error, "error_code", None) or ""
        raise failure(url, "list", error.status_code or 0, code, str(error.reason)) from error
    except AzureError as error:
        raise OSError(f"{url}: {type(error).__name__} while listing") from error


def _azure_setting(*names: str) -> str:
    values = (os.environ.get(f"AZURE_STORAGE_{name}") for name in names)
    return next(filter(None, values), "")
