"""The backends for object stores."""

import errno
from contextlib import suppress

from tierctl.tiers.driver import Stream
from tierctl.tiers.drivers.fsspec.backend import Backend, pieces_of
from tierctl.tiers.residency import region_in

_PART = 16 << 20
_MAX_PARTS = 10_000


class Bucket(Backend):
    """An object store. It has no folders, and `makedirs` would create the bucket."""

    moves_whole = True

    @property
    def anchor(self) -> str:
        return self.root.lstrip("/").partition("/")[0]

    def require_anchor(self) -> None:
        with suppress(PermissionError):  # A key that is limited to a prefix may not ask about the bucket.
            super().require_anchor()

    def make_folder(self, folder: str) -> None:
        return

    def move(self, source: str, target: str) -> None:
        self._copy_and_delete(source, target)

    def tidy(self, folder: str) -> bool:
        return True


class CommittingBucket(Bucket):
    """A store in which an object appears only when its upload is completed: Azure, Google's, OCI and S3.

    A temporary name would cost a copy, which Azure and OCI finish in the background and Google bills.
    """

    writes_in_place = True

    def path(self, name: str) -> str:
        path = super().path(name)
        if "?" in name and "#" in name and not self.fs._strip_protocol(path).endswith(name):
            raise OSError(
                errno.EINVAL, 'this backend would store a name with "?" and "#" under another; rename it'
            )
        return path

    def upload(self, path: str, stream: Stream) -> None:
        if stream.size <= _PART:
            data = b"".join(block.data for block in stream)
            stream.alive()
            self.fs.pipe_file(path, data)
        else:
            self._upload_parts(path, stream, max(_PART, -(-stream.size // _MAX_PARTS)))

    def _upload_parts(self, path: str, stream: Stream, part: int) -> None:
        """Closing completes the upload. adlfs does so even with `autocommit=False`."""
        with self._creating(path, block_size=part) as file:
            for piece in pieces_of(stream):
                file.write(piece)
            stream.alive()
            file.close()


class S3(CommittingBucket):
    """s3fs can send the last part first, and complete the upload in a step of its own."""

    def path(self, name: str) -> str:
        if "?versionId=" in name:
            raise OSError(errno.EINVAL, 's3fs takes "?versionId=" in a name for a version; use driver s3')
        return super().path(name)

    def require_anchor(self) -> None:
        """Older releases of s3fs have no `info` on a bucket that is empty."""
        with suppress(PermissionError):
            self.fs.call_s3("head_bucket", Bucket=self.anchor)

    def region(self, path: str) -> str | None:
        return region_in(self.fs.call_s3("get_bucket_location", Bucket=self.fs.split_path(path)[0]))

    def _upload_parts(self, path: str, stream: Stream, part: int) -> None:
        with self._creating(path, autocommit=False, block_size=part) as file:
            self.fs.transaction.files.clear()  # It would hold on to every file that was ever opened so.
            for piece in pieces_of(stream):
                file.write(piece)
            file.close()
            stream.alive()
            file.commit()
