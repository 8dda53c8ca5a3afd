"""Finds the files that `from_pretrained` needs beside the weights in another tool's folder.

Only known names are taken, since such a folder may also hold pickles, logs and the job's arguments.
"""

import posixpath
import re
from collections.abc import Collection, Mapping
from functools import partial

from tierctl.engine.operations.export.foreign import read_file
from tierctl.engine.operations.export.model_files import Files, ModelFiles
from tierctl.engine.operations.export.source import Source
from tierctl.engine.storage.reader import Reader
from tierctl.tiers.format.attachments import is_file_name
from tierctl.tiers.format.manifest import File

_ADAPTER, _ADAPTER_CONFIG = "adapter_model", "adapter_config.json"
_CONFIGS = re.compile(r"(generation_)?config\.json")
_CODE = re.compile(r"(?!zero_to_fp32)\w+\.py")
_TOKENIZER = re.compile(
    r"""(\w*tokenizer\w*/)?(
        \w*(tokenizer|processor)_config\.json | (tokenizer|special_tokens_map|added_tokens|tekken)\.json
        | [\w.-]*(vocab|merges)[\w.-]*\.(json|txt) | (normalizer|emoji|byte_maps)\.json | dict\.txt
        | [\w.-]*(piece|spm|tokenizer|tiktoken|bpe)[\w.-]*\.model | [\w.-]+\.(spm|tiktoken|tokenizer)
        | bpe\.codes | chat_template\.(jinja|json) | additional_chat_templates/[^/]+\.jinja
    )""",
    re.VERBOSE,
)


def adapter_keys(names: Collection[str], key: str) -> dict[str, str]:
    """For each PEFT adapter that `key` stands for: its key, and the prefix of its files in the export.

    In a folder without a whole model, "model" stands for the adapters. An only adapter gets no prefix.
    """
    folder, stem = posixpath.split(key)
    has_model = any(name in names for name in (f"{key}.safetensors", f"{key}.safetensors.index.json"))
    if stem != _ADAPTER and (stem != "model" or has_model):
        return {}
    inner = _names_in(folder, names)
    prefixes = [name.removesuffix(_ADAPTER_CONFIG) for name in inner if _is_adapter_config(name, inner)]
    return {posixpath.join(folder, f"{p}{_ADAPTER}"): p if prefixes[1:] else "" for p in prefixes}


def files_beside(source: Source, found: Mapping[str, File], key: str) -> ModelFiles:
    """The configs and the tokenizer that go with `key`. `source` has the weights that it stands for."""
    reader, (folder, stem) = source.reader, posixpath.split(key)
    files = {name: found[posixpath.join(folder, name)] for name in _names_in(folder, found)}
    result = ModelFiles()
    if adapters := adapter_keys(found, key):
        for adapter, weights in zip(source.tree[1], source.tree[2], strict=True):
            config = found[posixpath.join(posixpath.dirname(adapter), _ADAPTER_CONFIG)]
            result.configs[adapters[adapter] + _ADAPTER_CONFIG] = partial(read_file, reader, config)
            file = f"{adapters[adapter]}{_ADAPTER}.safetensors"
            result.adapters[file] = {name: f"{adapter}.{name}" for name in weights[1]}
    elif stem == "model" and "config.json" in files:
        result.configs = _matching(reader, files, _CONFIGS)
    else:
        return result
    result.tokenizer = _matching(reader, files, _TOKENIZER)
    settings = (read for name, read in (result.configs | result.tokenizer).items() if "config." in name)
    if any(b'"auto_map"' in read() for read in settings):
        result.configs |= _matching(reader, files, _CODE)
    return result


def _is_adapter_config(name: str, names: Collection[str]) -> bool:
    weights = f"{name.removesuffix(_ADAPTER_CONFIG)}{_ADAPTER}.safetensors"
    return posixpath.basename(name) == _ADAPTER_CONFIG and name.count("/") < 2 and weights in names


def _names_in(folder: str, names: Collection[str]) -> list[str]:
    prefix = posixpath.join(folder, "")
    return sorted(filter(is_file_name, (n.removeprefix(prefix) for n in names if n.startswith(prefix))))


def _matching(reader: Reader, files: Mapping[str, File], pattern: re.Pattern[str]) -> Files:
    return {name: partial(read_file, reader, file) for name, file in files.items() if pattern.fullmatch(name)}
