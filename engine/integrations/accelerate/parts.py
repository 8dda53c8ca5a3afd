"""Presents an Accelerator to a source as the objects that it has prepared."""

from typing import Any

from tierctl.engine.state.flatten.state_adapters import StateAdapter
from tierctl.engine.state.sources.pairing import Kind
from tierctl.engine.state.sources.parts import Parts


class AcceleratorParts(Parts):
    """The parts of an Accelerator whose adapter has `contents` as its state dict."""

    def __init__(self, contents: dict[str, Any]) -> None:
        self._lengths = {key: len(value) for key, value in contents.items() if isinstance(value, list)}
        live = {
            f"{key}.{n}": _ordinary(key, each)
            for key in self._lengths
            for n, each in enumerate(contents[key])
        }
        live |= {key: contents[key] for key in ("scaler", "rng") if contents[key] is not None}
        kinds: dict[str, Kind] = {path: "optimizer" for path in live if path.startswith("optimizers.")}
        super().__init__(live, kinds)

    def joined(self, saved: dict[str, Any], step: int) -> dict[str, Any]:
        lists = {
            key: [saved.pop(f"{key}.{n}", None) for n in range(size)] for key, size in self._lengths.items()
        }
        return {**lists, **saved, "step": 0}  # Its own step counts the batches of one accumulation.


def _ordinary(key: str, value: Any) -> Any:
    if key == "schedulers":
        return getattr(value, "scheduler", value)
    is_under_fsdp1 = key == "models" and isinstance(value, StateAdapter)
    return value.state_dict() if is_under_fsdp1 else value
