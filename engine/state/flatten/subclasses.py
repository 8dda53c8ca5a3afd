"""The stored form of a tensor subclass whose inner tensors encode its values, as a quantized one's do.

Its node is ["custom", "subclass", dict of the inner tensors, *SubclassTraits]. The dict also has the
metadata of `__tensor_flatten__` under `METADATA`, if that can be saved.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import Parameter

from tierctl.engine.state.shards.local import SubclassParts, settings_of
from tierctl.engine.state.shards.spec import place_in_mesh
from tierctl.errors import Unsupported

SUBCLASS = "subclass"
METADATA = "(metadata)"


class SubclassTraits(NamedTuple):
    """What a restore can compare with a live tensor before it reads anything. Its fields are JSON."""

    module: str
    name: str
    shape: list[int]
    """The shape of the whole tensor, also for a DTensor."""
    local_shape: list[int]
    local_strides: list[int]
    place: str
    """Which part of a DTensor this is, or empty if it is the whole."""
    settings: list[str]
    """The leaves of the metadata, each as "path=value"."""
    is_parameter: bool
    requires_grad: bool

    @classmethod
    def of(cls, outer: Tensor, local: Tensor, parts: SubclassParts) -> "SubclassTraits":
        """Describes `local`, which is `outer` or the subclass inside the DTensor `outer`."""
        settings = settings_of(parts.metadata)
        if any(isinstance(value, Tensor | np.ndarray) for value in settings.values()):
            raise Unsupported("its __tensor_flatten__ has tensors or arrays among the metadata")
        return cls(
            type(local).__module__,
            type(local).__qualname__,
            list(outer.shape),
            list(local.shape),
            list(local.stride()),
            place_in_mesh(outer),
            [f"{path}={value}" for path, value in settings.items()],
            isinstance(outer, Parameter),
            outer.requires_grad and outer.is_leaf,
        )

    @classmethod
    def parse(cls, traits: list[Any]) -> "SubclassTraits | None":
        """Returns None if the traits of a record's node are malformed."""
        if list(map(type, traits)) != [str, str, list, list, list, str, list, bool, bool]:
            return None
        parsed = cls(*traits)
        numbers = {*map(type, parsed.shape + parsed.local_shape + parsed.local_strides)}
        return parsed if numbers <= {int} and {*map(type, parsed.settings)} <= {str} else None

    def difference_from(self, live: "SubclassTraits") -> str | None:
        """Says how a live tensor differs. A setting that only one has may be from another release."""
        if self.name != live.name:
            return f"is a {self.name} in the checkpoint and a {live.name} here"
        if self.shape != live.shape:
            return f"has shape {self.shape} in the checkpoint and {live.shape} here"
        if self.place != live.place:
            return self.other_layout()
        here = dict(setting.partition("=")[::2] for setting in live.settings)
        for path, _, value in (setting.partition("=") for setting in self.settings):
            if here.get(path, value) != value:
                return f"has {path}={value} in the checkpoint and {here[path]} here"
        return None

    def other_layout(self) -> str:
        return f"is a {self.name}, which can be restored only if it is sharded as it was at the save"
