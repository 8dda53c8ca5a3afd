"""tierctl for Lightning."""

from tierctl.engine.integrations.lightning import *  # noqa: F403
