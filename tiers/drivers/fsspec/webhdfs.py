"""The backend for HDFS through its REST interface."""

from tierctl.tiers.drivers.fsspec.backend import Backend


class WebHdfs(Backend):
    """The backend for WebHDFS, with a rename that replaces its target.

    HDFS answers `false` to a plain rename onto an existing file, and fsspec's `mv` ignores that answer.
    """

    def move(self, source: str, target: str) -> None:
        if self._rename(source, target):
            return
        # The server is a gateway that ignores OVERWRITE, so the old file has to be deleted first.
        self.fs.info(source)
        self.delete(target)
        if not self._rename(source, target):
            raise OSError("the server refused to rename the file")

    def _rename(self, source: str, target: str) -> bool:
        """Rename with OVERWRITE, and return whether that succeeded.

        A name node that supports the option replies with an empty body or an error.
        """
        reply = self.fs._call("RENAME", "put", source, destination=target, renameoptions="OVERWRITE")
        return not reply.content or reply.json().get("boolean") is True
