"""What is public, as far as the code itself tells: Python names, policy keys, commands and variables."""

import ast
import inspect
import pkgutil
import re
import textwrap
import typing
from abc import ABC
from enum import Enum
from importlib import import_module
from pathlib import Path

from pydantic import BaseModel
from release.public_list import Entry

import tierctl
import tierctl.integrations
from tierctl.tiers import drivers
from tierctl.tiers.driver import Driver
from tierctl.tools.cli import build

FOR_PLUG_INS = {
    "tierctl.tiers.driver": ["Driver", "Entry", "Options", "Space", "Stream", "Thaw"],
    "tierctl.tiers.blocks": ["Block"],
    "tierctl.tiers.layout": ["temporary_name"],
    "tierctl.tiers.conformance": ["DriverSuite"],
}
INTERNAL = {
    "Block": {"from_chunks"},
    "CheckpointInfo": {"__init__"},
    "Handle": {"__init__", "committed", "committed_for_next_save", "committing"},
    "Restored": {"__init__"},
    "Shard": {"may_differ", "padded", "regions", "trainable", "views"},
    "TieredCheckpoint": {"on_safe_point", "on_validation_due"},
}
"""Members that have no underscore because other modules of tierctl use them."""
IN_OWN_ENVIRONMENTS = {"megatron", "torchtitan"}
"""Integrations that cannot be imported here. Their suites in tests/frameworks check a section each."""
_PROTOCOLS = {"__init__", "__enter__", "__exit__", "__iter__"}


def python_names():
    found = _module("tierctl", tierctl.__all__)
    if isinstance(tierctl.__version__, str):
        found["tierctl.__version__"] = Entry()
    errors = import_module("tierctl.errors")
    shared = [name for name in tierctl.__all__ if getattr(errors, name, None) is getattr(tierctl, name)]
    return found | {"tierctl.errors": Entry(shared, "the same classes")}


def plug_in_names():
    found = {f"entry points {drivers.ENTRY_POINTS}": Entry()}
    for module, names in FOR_PLUG_INS.items():
        found |= _module(module, names)
    return found


def integration_names():
    found = {}
    for each in pkgutil.iter_modules(tierctl.integrations.__path__, "tierctl.integrations."):
        if each.name.rpartition(".")[2] not in IN_OWN_ENVIRONMENTS:
            found |= names_in(each.name)
    return found


def names_in(module):
    return _module(module, [name for name in vars(import_module(module)) if not name.startswith("_")])


def _module(module, names):
    found = {}
    for name in names:
        value, path = getattr(import_module(module), name), f"{module}.{name}"
        found |= _class(path, value) if isinstance(value, type) else {path: Entry([_signature(value)])}
    return found


def _class(path, cls):
    foreign = [base for base in cls.__mro__ if not base.__module__.startswith("tierctl")]
    if issubclass(cls, Exception):
        bases = [base for base in cls.__mro__[1:] if base not in Exception.__mro__]
        return {path: Entry([f"is {base.__name__}" for base in bases] + [f"exit status {cls.exit_status}"])}
    found = {
        path: Entry([f"is {b.__name__}" for b in cls.__bases__ if b in foreign and b not in (object, ABC)])
    }
    if issubclass(cls, BaseModel):  # Its other members serve the engine.
        return found | {f"{path}.{name}": Entry() for name in cls.model_fields}
    if issubclass(cls, tuple):
        found[path].traits.append(_signature(cls))
    own = [base for base in reversed(cls.__mro__) if base not in foreign]
    for name in dict.fromkeys(name for base in own for name in _members(base)):
        is_frameworks = not name.startswith("_") and any(_has(base, name) for base in foreign)
        if not is_frameworks and name not in INTERNAL.get(cls.__name__, ()):
            found[f"{path}.{name}"] = Entry(_member_traits(cls, name), owner=path)
    return found


def _members(cls):
    """With the attributes that its methods set."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    stores = (n for n in ast.walk(tree) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    assigned = [node.attr for node in stores if ast.unparse(node.value) == "self"]
    names = [*inspect.get_annotations(cls), *vars(cls), *assigned]
    return [name for name in names if not name.startswith("_") or name in _PROTOCOLS]


def _has(foreign, name):
    is_framework = foreign.__module__.split(".")[0] in ("lightning", "torchtitan", "transformers")
    return hasattr(foreign, name) or (is_framework and f"self.{name} = " in inspect.getsource(foreign))


def _member_traits(cls, name):
    value = inspect.getattr_static(cls, name, None)
    function = getattr(value, "__func__", value)
    if name.startswith("test_") or not inspect.isfunction(function) or function.__name__ == "<lambda>":
        return []
    traits = [_signature(function, is_method=not isinstance(value, staticmethod))]
    if cls is Driver:
        traits += ["plug-ins override it"] + ["abstract"] * (name in cls.__abstractmethods__)
    return traits


def _signature(function, is_method=False):
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    bare = [each.replace(annotation=each.empty) for each in parameters]
    return re.sub(r"<function .*? at 0x[0-9a-f]+>", "...", str(inspect.Signature(bare)))


def policy_keys():
    found = _section("", tierctl.Policy)
    for name in drivers.driver_names():
        if (driver := drivers.driver_type(name)).__module__.startswith("tierctl."):
            found[f"tiers[{name}]"] = Entry(note="a driver")
            found |= _section(f"tiers[{name}]", driver.options_type)
    return {"(top level)": Entry()} | found


def _section(path, model):
    found = {}
    for name, field in model.model_fields.items():
        key, kinds = f"{path}.{field.alias or name}".lstrip("."), list(_within(field.annotation))
        default = field.get_default(call_default_factory=True)
        traits = ["required"] if field.is_required() else []
        if not traits and default not in (None, (), {}) and not isinstance(default, BaseModel):
            traits.append(f"default {default}")
        traits += [f"may be {kind}" for kind in kinds if isinstance(kind, str)]
        found[key] = Entry(traits, owner=path or "(top level)")
        for kind in kinds:
            if not typing.get_origin(kind) and isinstance(kind, type) and issubclass(kind, BaseModel):
                found |= _section(key, kind)
    return found


def _within(annotation):
    yield annotation
    inner = typing.get_args(annotation)
    for each in inner[:1] if typing.get_origin(annotation) is typing.Annotated else inner:
        yield from _within(each)


def commands():
    group, found = build(), {}
    for name, command in {"tierctl": group, **group.commands}.items():
        found[name] = Entry([], " ".join(command.help.split("\n\n")[0].split()))
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            long_names = (option for option in each.opts if option.startswith("--"))
            spelling = f"argument {arguments.index(each) + 1}" if each in arguments else next(long_names)
            note = "" if getattr(each, "is_flag", False) else each.metavar or ""
            found[f"{name} {spelling}"] = Entry(_parameter_traits(each, spelling), note, owner=name)
    found["tierctl --help"] = Entry(group.context_settings["help_option_names"])
    return found


def _parameter_traits(parameter, spelling):
    traits, default = [], parameter.default
    if parameter.param_type_name == "option":
        traits += [f"also {other}" for other in parameter.opts if other != spelling]
        traits += [f"opposite {other}" for other in parameter.secondary_opts]
        traits.append("flag" if parameter.is_flag or _counts(parameter) else "takes a value")
    traits += ["required"] * parameter.required
    traits += ["repeatable"] * (parameter.multiple or parameter.nargs < 0 or _counts(parameter))
    if isinstance(default, Enum):
        return [*traits, f"default {default.value}", *(f"may be {each.value}" for each in type(default))]
    return (
        traits
        if default is None or default is False or _counts(parameter)
        else [*traits, f"default {default}"]
    )


def _counts(parameter):
    """Whether it is a flag like -v, whose value is how often it was given."""
    return getattr(parameter, "count", False)


def commands_with_json():
    return {name.split()[0] for name in commands() if name.endswith(" --json")}


def variables():
    """A name counts where it is a whole string, so that a mention in a message does not keep it alive."""
    root, names = Path(__file__).parents[2], set()
    for layer in ("engine", "policies", "tiers", "tools"):
        for path in (root / layer).rglob("*.py"):
            names |= {*re.findall(r'"((?:TIERCTL|SLURM|MASTER)_[A-Z_]+)"', path.read_text())}
    return {name: Entry() for name in sorted(names)}
