"""Saves a tokenizer, a processor, an image processor or a feature extractor."""

from pathlib import Path
from typing import Any

from tierctl.engine.integrations.pretrained.settings import settings_of
from tierctl.engine.state.flatten.state_adapters import Preprocessor, StateAdapter
from tierctl.engine.state.flatten.tree import SCALARS

_TOKENIZER_SETTINGS = ("chat_template", "init_kwargs", "_special_tokens_map", "_extra_special_tokens")


def adapter(value: Any) -> StateAdapter | None:
    """The adapter for a preprocessor in a state. A subclass with a `state_dict` of its own needs none."""
    return None if hasattr(type(value), "state_dict") else Preprocessor(value)


def parts_of(preprocessor: Any) -> list[Any]:
    """The tokenizer and the other preprocessors that a processor saves with itself."""
    return [value for value in vars(preprocessor).values() if hasattr(type(value), "save_pretrained")]


def fingerprint(preprocessor: Any) -> object:
    """A value that changes when the files would. It leaves out the vocabulary, which is slow to read."""
    attributes = vars(preprocessor)
    if not hasattr(type(preprocessor), "added_tokens_decoder"):
        return settings_of(attributes), list(map(fingerprint, parts_of(preprocessor)))
    settings = {k: v for k, v in attributes.items() if type(v) in SCALARS or k in _TOKENIZER_SETTINGS}
    post_processor = getattr(attributes.get("_tokenizer"), "post_processor", None)
    return settings_of(settings), len(preprocessor.added_tokens_decoder), repr(post_processor)


def write(preprocessor: Any, folder: Path) -> None:
    preprocessor.save_pretrained(str(folder))
