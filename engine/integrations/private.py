"""Checks that a framework still has the private attributes on which an adapter relies."""

from collections.abc import Iterable
from operator import attrgetter

from tierctl.errors import Unsupported


def require_attributes(owner: object, names: Iterable[str], tested_with: str) -> None:
    """Raises unless `owner`, an object or a class, has all these attributes. A name may contain dots.

    `tested_with` names a release that has them, like "DeepSpeed 0.20".
    """
    for name in names:
        try:
            attrgetter(name)(owner)
        except AttributeError:
            kind = getattr(owner, "__name__", type(owner).__name__)
            raise Unsupported(
                f"{kind} has no attribute {name}, which tierctl needs to save all of its state; install "
                f"{tested_with}, with which tierctl was tested"
            ) from None
