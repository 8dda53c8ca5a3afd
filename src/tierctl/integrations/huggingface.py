"""tierctl for the Hugging Face Trainer."""

from tierctl.engine.integrations.huggingface import *  # noqa: F403
