"""Validates the tags of a save: short texts by name, such as the id of a tracker's run."""

from collections.abc import Mapping

from tierctl.errors import UsageError
from tierctl.tiers.format.limits import MAX_TAG_LENGTH, MAX_TAG_NAME_LENGTH, MAX_TAGS


def as_tags(tags: Mapping[str, str] | None) -> dict[str, str]:
    """Returns a copy of the caller's tags. Raises `UsageError` if they cannot be stored."""
    if not isinstance(tags, Mapping | None):
        raise UsageError(f'tags are a dict of texts, like {{"wandb": run_id}}, not a {type(tags).__name__}')
    if tags and len(tags) > MAX_TAGS:
        raise UsageError(f"a checkpoint has at most {MAX_TAGS} tags, not {len(tags)}; put the rest in state")
    return {_as_name(name): _as_text(name, text) for name, text in (tags or {}).items()}


def _as_name(name: object) -> str:
    if isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= MAX_TAG_NAME_LENGTH:
        return name
    raise UsageError(f"a tag's name is 1 to {MAX_TAG_NAME_LENGTH} printable characters, not {name!r:.60}")


def _as_text(name: str, text: object) -> str:
    if not isinstance(text, str):
        advice = "leave it out" if text is None else "convert it with str(), or pass a number in metrics"
        raise UsageError(f'the tag "{name}" must be text, not {type(text).__name__}; {advice}')
    if len(text) > MAX_TAG_LENGTH:
        raise UsageError(
            f'the tag "{name}" has {len(text)} characters, and the limit is {MAX_TAG_LENGTH}; '
            "put long text in state"
        )
    try:
        return text.encode().decode()  # This also turns a subclass, such as a str enum, into plain text.
    except UnicodeEncodeError as error:
        raise UsageError(f'the tag "{name}" is not valid Unicode at character {error.start}') from None
