"""Judges a bucket's lifecycle rules: which of them defeat the policy, and which it needs."""

from collections.abc import Iterator, Sequence
from typing import Any

from tierctl.tiers.drivers.s3.options import FROZEN_CLASSES

Rule = dict[str, Any]

_ONLY_DATA_ABOVE = 16 << 20
"""A record has a few bytes for each MiB of its part, and so stays below this up to a terabyte."""


def harms(rules: Sequence[Rule], prefix: str) -> Iterator[str]:
    for rule in rules:
        scope = _scope(rule)
        if scope is None or not (prefix.startswith(scope["Prefix"]) or scope["Prefix"].startswith(prefix)):
            continue
        title = f'lifecycle rule "{rule["ID"]}"' if rule.get("ID") else "a lifecycle rule"
        if when := _when(rule.get("Expiration", {})):
            yield (
                f"{title} deletes files {when}, whatever is kept or pinned; "
                "remove it, or keep it off this tier's path"
            )
        freezing = [step for step in rule.get("Transitions", ()) if step["StorageClass"] in FROZEN_CLASSES]
        if freezing and scope.get("ObjectSizeGreaterThan", 0) < _ONLY_DATA_ABOVE:
            yield (
                f"{title} moves files to {freezing[0]['StorageClass']} {_when(freezing[0])}, and can freeze "
                "manifests and records, without which a copy cannot be listed or read; set the tier's "
                f"storage_class in its place, or give it ObjectSizeGreaterThan {_ONLY_DATA_ABOVE}"
            )


def provide(rules: Sequence[Rule], prefix: str, action: str) -> bool:
    """Whether a rule takes that action on everything under the prefix."""
    scopes = (_scope(rule) for rule in rules if action in rule)
    return any(
        scope and prefix.startswith(scope["Prefix"]) and not scope.get("ObjectSizeLessThan")
        for scope in scopes
    )


def _scope(rule: Rule) -> dict[str, Any] | None:
    """The rule's filter, flat. None if it is off or asks for tags, of which tierctl sets none."""
    outer = rule.get("Filter", {})
    scope = {"Prefix": rule.get("Prefix", ""), **outer, **outer.get("And", {})}
    return None if rule.get("Status") != "Enabled" or scope.get("Tag") or scope.get("Tags") else scope


def _when(step: dict[str, Any]) -> str:
    if "Date" in step:
        return f"from {step['Date']:%Y-%m-%d} on"
    return f"after {step['Days']} days" if "Days" in step else ""
