"""Reads and extends public.txt, and judges whether a change would break what users have written."""

import ast
from dataclasses import dataclass, field
from pathlib import Path

LIST = Path(__file__).with_name("public.txt")

DEMANDS = {"required", "abstract"}
"""Traits that ask something of users, and so may be lost but never gained. Others may only be gained."""


@dataclass
class Entry:
    traits: list = field(default_factory=list)
    note: str = ""
    """For the reader only."""
    owner: str | None = None
    """The entry whose users must satisfy this one's demands."""

    def line(self, name):
        text = f"{name}: {'; '.join(self.traits)}" if self.traits else name
        return f"{text}  # {self.note}" if self.note else text


def _split(text, section):
    """The text before the section's entries, their lines, and the text after them."""
    before, heading, rest = text.partition(f"\n[{section}]\n")
    assert heading, f"public.txt has no section [{section}]"
    body, gap, after = f"\n{rest}".partition("\n\n")
    lines = body.strip("\n").splitlines()
    comments = "".join(f"{line}\n" for line in lines if line.startswith("#"))
    return before + heading + comments, [line for line in lines if line[0] != "#"], gap[1:] + after


def read(text, section):
    entries = {}
    for line in _split(text, section)[1]:
        line, _, note = line.partition("  # ")
        name, _, traits = line.partition(": ")
        entries[name] = Entry(traits.split("; ") if traits else [], note)
    return entries


def written(text, section, entries):
    """Returns the text with these entries in the section. Listed ones keep their order and their notes."""
    before, _, after = _split(text, section)
    listed = read(text, section)
    names, position = list(listed), 0
    for name in entries:  # A new entry goes after the one that was found before it.
        if name not in listed:
            names.insert(position, name)
        position = names.index(name) + 1
    lines = (Entry(entries[name].traits, listed.get(name, entries[name]).note).line(name) for name in names)
    return before + "".join(f"{line}\n" for line in lines) + after


def breaks(listed, found):
    for name, old in listed.items():
        if name not in found:
            yield f"gone: {old.line(name)}"
        elif not _is_kept(old.traits, found[name].traits):
            yield f"was: {old.line(name)}\n is: {found[name].line(name)}"
    for name, new in found.items():
        if name not in listed and new.owner in listed and DEMANDS & {*new.traits}:
            yield f"a new demand: {new.line(name)}"


def additions(listed, found):
    return [
        entry.line(name)
        for name, entry in found.items()
        if name not in listed or {*entry.traits} != {*listed[name].traits}
    ]


def _is_kept(old, new):
    if DEMANDS & {*new} - {*old}:
        return False
    lost = {*old} - {*new} - DEMANDS
    if "plug-ins override it" in old:  # Theirs would not take a new argument.
        return not lost
    signatures = [trait for trait in new if trait.startswith("(")]
    return all(trait.startswith("(") and any(_accepts(s, trait) for s in signatures) for trait in lost)


def _accepts(new, old):
    """Whether each call that fits the old signature fits the new, and means the same."""
    new, old = (ast.parse(f"def f{signature}: ...").body[0].args for signature in (new, old))
    positional, named, defaults = _parameters(new)
    old_positional, old_named, old_defaults = _parameters(old)
    return (
        positional[: len(old_positional)] == old_positional
        and old_named <= named
        and old_defaults.items() <= defaults.items()
        and {*positional, *named} - defaults.keys() <= {*old_positional, *old_named}
        and (not old.vararg or (new.vararg and positional == old_positional))
        and (not old.kwarg or new.kwarg)
    )


def _parameters(arguments):
    positional = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
    keywords = [each.arg for each in arguments.kwonlyargs]
    pairs = [
        *zip(reversed(positional), reversed(arguments.defaults), strict=False),
        *zip(keywords, arguments.kw_defaults, strict=True),
    ]
    named = {*keywords, *(each.arg for each in arguments.args)}
    return positional, named, {name: ast.dump(value) for name, value in pairs if value}
