"""Finds a driver by the name that a policy gives it."""

from functools import cache
from importlib import import_module

from tierctl.tiers.driver import Driver

ENTRY_POINTS = "tierctl.drivers"

# Not entry points themselves: scanning the installed packages would slow every command's start.
_BUILT_IN = {
    "memory": ("posix", "MemoryDriver"),
    "local": ("posix", "LocalDriver"),
    "shared": ("posix", "SharedDriver"),
    "lustre": ("lustre", "LustreDriver"),
    "s3": ("s3", "S3Driver"),
    "fsspec": ("fsspec", "FsspecDriver"),
}


def driver_names() -> list[str]:
    from importlib.metadata import entry_points

    return [*_BUILT_IN, *sorted(entry_points(group=ENTRY_POINTS).names - set(_BUILT_IN))]


@cache
def driver_type(name: str) -> type[Driver]:
    """Raises KeyError for an unknown name, and ValueError for a plug-in that is not a driver."""
    if name in _BUILT_IN:
        module, attribute = _BUILT_IN[name]
        found = getattr(import_module(f"{__name__}.{module}"), attribute)
    else:
        from importlib.metadata import entry_points

        entry = entry_points(group=ENTRY_POINTS)[name]
        try:
            found = entry.load()
        except Exception as error:
            raise ValueError(f'the plug-in for driver "{name}" cannot be loaded: {error}') from error
    if not (isinstance(found, type) and issubclass(found, Driver)):
        raise ValueError(f'the plug-in for driver "{name}" is not a subclass of Driver')
    if lacking := ", ".join(sorted(found.__abstractmethods__)):
        raise ValueError(f'the plug-in for driver "{name}" lacks the methods {lacking}')
    return found
