"""The registry of drivers: finds a driver's class by the name that a policy uses.

To add a built-in driver, put its module in this package and add one line to `_BUILT_IN`. A driver in another
package registers itself under the entry point group "tierctl.drivers"; see examples/plugin.
"""

from functools import cache
from pkgutil import resolve_name

from tierctl.tiers.driver import Driver

ENTRY_POINTS = "tierctl.drivers"

_BUILT_IN = {
    "memory": "per_node:MemoryDriver",
    "local": "per_node:LocalDriver",
    "shared": "posix:SharedDriver",
    "lustre": "lustre:LustreDriver",
    "s3": "s3:S3Driver",
    "fsspec": "fsspec:FsspecDriver",
}
"""Each driver's "module:class" in this package. A module is imported only when a policy uses it.

These are not entry points, since scanning the installed packages would slow the start of every command.
"""


def driver_names() -> list[str]:
    """The names of the built-in drivers, and then those of the installed plug-ins."""
    from importlib.metadata import entry_points

    return [*_BUILT_IN, *sorted(entry_points(group=ENTRY_POINTS).names - set(_BUILT_IN))]


@cache
def driver_type(name: str) -> type[Driver]:
    """The driver's class. Raises KeyError for an unknown name, and ValueError for a broken plug-in."""
    if name in _BUILT_IN:
        found = resolve_name(f"{__name__}.{_BUILT_IN[name]}")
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
