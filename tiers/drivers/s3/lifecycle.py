"""Checks a bucket's lifecycle rules: whether any defeats the policy, and whether a needed one exists."""

from collections.abc import Iterator, Sequence
from typing import Any

from tierctl.tiers.drivers.s3.options import FROZEN_CLASSES

Rule = dict[str, Any]

_ONLY_DATA_ABOVE = 16 << 20
"""Only data files are larger than this. A record has a few bytes per MiB, so it fits for parts up to 1 TB."""


def warnings(rules: Sequence[Rule], prefix: str) -> Iterator[str]:
    """Yield a warning for each rule that deletes files under the prefix, or can freeze manifests there."""
    for rule in rules:
        scope = _scope(rule)
        if scope is None or not (prefix.startswith(scope["Prefix"]) or scope["Prefix"].startswith(prefix)):
            continue
        title = f'lifecycle rule "{rule["ID"]}"' if rule.get("ID") else "a lifecycle rule"
        if when := _when(rule.get("Expiration", {})):
            yield (
                f"{title} deletes files {when}, whatever is kept or pinned, and with save.incremental "
                "also the base that newer checkpoints share; remove it, or exclude this tier's path from it"
            )
        freezing = [step for step in rule.get("Transitions", ()) if step["StorageClass"] in FROZEN_CLASSES]
        if freezing and scope.get("ObjectSizeGreaterThan", 0) < _ONLY_DATA_ABOVE:
            yield (
                f"{title} moves files to {freezing[0]['StorageClass']} {_when(freezing[0])}, and can freeze "
                "manifests and records, without which a copy cannot be listed or read; set the tier's "
                f"storage_class instead, or give the rule ObjectSizeGreaterThan {_ONLY_DATA_ABOVE}"
            )


def has_action(rules: Sequence[Rule], prefix: str, action: str) -> bool:
    """Whether a rule takes that action on everything under the prefix."""
    scopes = (_scope(rule) for rule in rules if action in rule)
    for_all_sizes = (scope for scope in scopes if scope and not scope.get("ObjectSizeLessThan"))
    return any(prefix.startswith(scope["Prefix"]) for scope in for_all_sizes)


def _scope(rule: Rule) -> dict[str, Any] | None:
    """The rule's filter as one dict. None if the rule is disabled or needs tags, which tierctl never sets."""
    outer = rule.get("Filter", {})
    scope = {"Prefix": rule.get("Prefix", ""), **outer, **outer.get("And", {})}
    return None if rule.get("Status") != "Enabled" or scope.get("Tag") or scope.get("Tags") else scope


def _when(step: dict[str, Any]) -> str:
    """Describe when an action of a rule applies, or return "" if it has no time."""
    if "Date" in step:
        return f"from {step['Date']:%Y-%m-%d} on"
    return f"after {step['Days']} days" if "Days" in step else ""
