"""Where bytes live: a folder on disk, or a prefix on S3, Google Cloud Storage or Azure."""

import os

from buslake.storage.base import Store


def open_store(location: str) -> Store:
    """The store rooted at a folder or at an s3://, gs:// or az:// URL."""
    if "://" in location:
        from buslake.storage.cloud import CloudStore

        return CloudStore(location)
    from buslake.storage.local import LocalStore

    return LocalStore(location)


def open_parent(location: str) -> tuple[Store, str]:
    """The store that holds one file, and the file's key in it."""
    folder, name = location.rsplit("/", 1) if "://" in location else os.path.split(location)
    return open_store(folder or "."), name
