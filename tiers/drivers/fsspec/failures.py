"""Maps the exceptions of fsspec's backends to the error classes of a driver."""

import errno
import re
from ftplib import error_perm, error_temp

from tierctl.errors import Denied, Frozen, Full, TierError, Unreachable

_FULL = re.compile(r"No space left|Quota ?Exceeded|StorageFull|Insufficient Storage|File too large", re.I)


def kind_of(error: Exception) -> type[TierError]:
    text, number = f"{error} {error.__cause__}", getattr(error, "errno", None)
    reply = str(error)[:3] if isinstance(error, error_perm | error_temp) else ""
    if "InvalidObjectState" in text:
        return Frozen
    if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or reply in ("452", "552") or _FULL.search(text):
        return Full
    if (
        isinstance(error, PermissionError)
        or number == errno.EROFS
        or reply in ("530", "532", "550", "553")
        or any(getattr(error, key, None) in (401, 403) for key in ("status", "code", "status_code"))
        or str(error).startswith("Forbidden")  # From gcsfs.
        or re.search("Authentication|NoCredentials|BadHostKey", type(error).__name__)
    ):
        return Denied
    return Unreachable
