"""The backend for HDFS through its REST interface."""

from tierctl.tiers.drivers.fsspec.backend import Backend


class WebHdfs(Backend):
    """HDFS answers `false` to a plain rename onto an existing file, and fsspec's `mv` drops the answer."""

    def move(self, source: str, target: str) -> None:
        if self._rename(source, target):
            return
        # A gateway that ignores the option, so that the old file has to go first.
        self.fs.info(source)
        self.delete(target)
        if not self._rename(source, target):
            raise OSError("the server refused to rename the file")

    def _rename(self, source: str, target: str) -> bool:
        """A name node that takes the option answers with an empty body, or with an error."""
        reply = self.fs._call("RENAME", "put", source, destination=target, renameoptions="OVERWRITE")
        return not reply.content or reply.json().get("boolean") is True
