"""The earlier place of `tierctl.tiers.util.gc_pause`."""

from tierctl.tiers.util.gc_pause import collector_paused as collector_paused
