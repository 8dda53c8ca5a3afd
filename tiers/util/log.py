"""The `tierctl` logger, and a way to ignore an error that leaves a line in the log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("tierctl")


@contextmanager
def ignoring(*kinds: type[Exception], doing: str) -> Iterator[None]:
    """Like `contextlib.suppress`, but logs the error at DEBUG. `doing` reads like "removing a lease"."""
    try:
        yield
    except kinds as error:
        log.debug("ignored an error while %s: %s", doing, error)
