"""The adapter for a DeepSpeed engine in the state. It was tested with DeepSpeed 0.20.4."""

from typing import Any

from tierctl.engine.integrations.deepspeed.state import EngineState


def adapter(engine: Any) -> EngineState:
    return EngineState(engine)
