"""Recognizes a framework's classes by name, without importing the framework."""

from collections.abc import Mapping
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")


class ClassTable(Generic[T]):
    """Values for classes and their subclasses, by the top-level package and the name of the class."""

    def __init__(self, values: Mapping[tuple[str, str], T]) -> None:
        self.values = values
        # The keys are weak, since the class of a parametrized module references that module.
        self._found: WeakKeyDictionary[type, T | None] = WeakKeyDictionary()

    def get(self, kind: type) -> T | None:
        """Returns the value of the nearest base class that has one."""
        try:
            return self._found[kind]
        except KeyError:
            names = ((str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__)
            found = self._found[kind] = next(filter(None, map(self.values.get, names)), None)
            return found
