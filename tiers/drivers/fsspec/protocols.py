"""Chooses the backend for an fsspec file system by its protocol."""

from typing import Any

from tierctl.tiers.drivers.fsspec.backend import Backend
from tierctl.tiers.drivers.fsspec.buckets import S3, Bucket, CommittingBucket
from tierctl.tiers.drivers.fsspec.ftp import Ftp
from tierctl.tiers.drivers.fsspec.local import Local
from tierctl.tiers.drivers.fsspec.sftp import Sftp
from tierctl.tiers.drivers.fsspec.webhdfs import WebHdfs

_BACKENDS: dict[str, type[Backend]] = {
    "file": Local,
    "ftp": Ftp,
    "s3": S3,
    "sftp": Sftp,
    "oss": Bucket,  # ossfs appends to a visible object, and copies within one request.
    **dict.fromkeys(("gs", "gcs", "abfs", "az", "oci"), CommittingBucket),
    **dict.fromkeys(("webhdfs", "webHDFS"), WebHdfs),
}


def adapt(fs: Any, root: str) -> Backend:
    """Wrap a file system in the backend for its protocol, and turn off its cache of listings."""
    from fsspec.implementations.dirfs import DirFileSystem

    while isinstance(fs, DirFileSystem):  # It would hide the protocol of the file system that it wraps.
        fs, root = fs.fs, f"{fs.path}/{root}" if root != fs.path else root
    # This is not passed as an option, since sftp and others forward unknown options to their client.
    fs.dircache.use_listings_cache = False
    fs.dircache.clear()
    protocols = [fs.protocol] if isinstance(fs.protocol, str) else fs.protocol
    return next((_BACKENDS[name] for name in protocols if name in _BACKENDS), Backend)(fs, root)
