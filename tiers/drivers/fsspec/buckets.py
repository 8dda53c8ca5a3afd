"""The backends for object stores."""

import errno
from contextlib import suppress

from tierctl.tiers.driver import Stream
from tierctl.tiers.drivers.fsspec.backend import Backend, pieces_of
from tierctl.tiers.residency import region_in

_PART = 16 << 20
_MAX_PARTS = 10_000


class Bucket(Backend):
    """The backend for an object store. It makes no folders, since `makedirs` would create the bucket."""

    has_atomic_move = True

    @property
    def anchor(self) -> str:
        return self.root.lstrip("/").partition("/")[0]

    def require_anchor(self) -> None:
        with suppress(PermissionError):  # Credentials limited to a prefix cannot query the bucket.
            super().require_anchor()

    def make_folder(self, folder: str) -> None:
        return

    def move(self, source: str, target: str) -> None:
        self._copy_and_delete(source, target)

    def tidy(self, folder: str) -> bool:
        return True


class CommittingBucket(Bucket):
    """The backend for stores where an object appears only once its upload completes: Azure, GCS, OCI, S3.

    It uses no temporary name, since a rename is a copy: asynchronous on Azure and OCI, and billed on GCS.
    """

    writes_in_place = True

    def path(self, name: str) -> str:
        path = super().path(name)
        if "?" in name and "#" in name and not self.fs._strip_protocol(path).endswith(name):
            raise OSError(errno.EINVAL, 'this backend cannot store a name with "?" and "#"; rename it')
        return path

    def upload(self, path: str, stream: Stream) -> None:
        if stream.size <= _PART:
            data = b"".join(block.data for block in stream)
            stream.alive()
            self.fs.pipe_file(path, data)
        else:
            self._upload_parts(path, stream, max(_PART, -(-stream.size // _MAX_PARTS)))

    def _upload_parts(self, path: str, stream: Stream, part: int) -> None:
        """Upload in parts. Closing the file completes the upload, in adlfs even with `autocommit=False`."""
        with self._creating(path, block_size=part) as file:
            for piece in pieces_of(stream):
                file.write(piece)
            stream.alive()
            file.close()


class S3(CommittingBucket):
    """The backend for s3fs, which can send the last part and then complete the upload in a separate step."""

    def path(self, name: str) -> str:
        if "?versionId=" in name:
            raise OSError(errno.EINVAL, 's3fs reads "?versionId=" in a name as a version; use driver s3')
        return super().path(name)

    def require_anchor(self) -> None:
        """Use HeadBucket, since `info` fails for an empty bucket in older releases of s3fs."""
        with suppress(PermissionError):
            self.fs.call_s3("head_bucket", Bucket=self.anchor)

    def region(self, path: str) -> str | None:
        return region_in(self.fs.call_s3("get_bucket_location", Bucket=self.fs.split_path(path)[0]))

    def _upload_parts(self, path: str, stream: Stream, part: int) -> None:
        with self._creating(path, autocommit=False, block_size=part) as file:
            self.fs.transaction.files.clear()  # s3fs would keep a reference to each uncommitted file.
            for piece in pieces_of(stream):
                file.write(piece)
            file.close()
            stream.alive()
            file.commit()
