"""tierctl for torchtitan."""

from tierctl.engine.integrations.torchtitan import *  # noqa: F403
