"""Changes stored documents as a faulty writer would, with every checksum recomputed."""

import copy
import json

from tierctl._native import crc32c

ODD_VALUES = [
    None, True, False, 0, 1, 2, -1, 3, 0.5, float("nan"), 1e308, 1 << 31, 1 << 40, 1 << 63, 10**400,
    "", "x", "\ud800", "\0", "9" * 5000, "1e999999999", "..", "../../escaped", "files/../../../escaped",
    "files", "files/run.sh/x", "files/" + "a/" * 1500 + "b", "files/" + "a" * 300, "manifest.json",
    "part-00000.json", "part-00001.safetensors", "state", "zstd", "0001-01-01T00:00:00+10:00",
    "step-00000020-g9.9-00000000", "qint8", "int64", "bfloat16", "complex32", "torch.strided", "O", "S0",
    "tensor", "parameter", "trainable", "array", "list", "tuple", "dict", "ordered", "object", "optimizer",
    "generator", "custom", "set", "deque", "size", "bytes", "fraction", "numpy scalar", "packed tensor",
    [], {}, [[]], [0], [-1, -1], [0, 1 << 40], [1 << 40, 1 << 40], ["x", 1 << 40], [1] * 100,
    ["custom", "range", ["list", [0, 1 << 33, 1]]], ["tensor", 0], ["object", None], ["dict", [], []],
]  # fmt: skip


def signed(content, version=1):
    """Returns a document with a valid checksum. `content` is a dict, or the bytes of a JSON object."""
    text = content if isinstance(content, bytes) else json.dumps(content).encode()
    body = b'"format":%d,%s' % (version, text[1:])
    return b'{"crc32c":"%08x",%s' % (crc32c(body), body)


def content_of(path):
    """Returns a stored document without its checksum and format."""
    return {
        key: value for key, value in json.loads(path.read_bytes()).items() if key not in ("crc32c", "format")
    }


def rewrite(path, content, version=1):
    """Replaces a manifest, a mark, a journal page or a record. A record's manifest is updated too."""
    if not path.name.startswith("part-"):
        path.write_bytes(signed(content, version))
        return
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    path.write_bytes(data := data if version == 1 else b'{"format":%d,%s' % (version, data[1:]))
    manifest = content_of(path.with_name("manifest.json"))
    manifest["parts"][int(path.stem.removeprefix("part-"))] = [len(data), crc32c(data)]
    rewrite(path.with_name("manifest.json"), manifest)


def places(value):
    """Yields (container, key) for every value nested in `value`."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def restructured(content, choose):
    """Returns a copy with one value replaced, dropped or repeated. `choose` picks from a sequence."""
    content = copy.deepcopy(content)
    everywhere = list(places(content))
    holder, key = choose(everywhere)
    change = choose(["odd", "odd", "odd", "another's", "drop", "repeat"])
    if change == "drop":
        del holder[key]
    elif change == "repeat" and isinstance(holder, list):
        holder.insert(key, holder[key])
    elif change == "odd":
        holder[key] = copy.deepcopy(choose(ODD_VALUES))
    else:
        other, its_key = choose(everywhere)
        holder[key] = copy.deepcopy(other[its_key])
    return content


def garbled(data, choose):
    """Returns the data with a few bytes replaced, dropped or repeated, or with its end cut off."""
    start = choose(range(len(data) + 1))
    end = start + choose([0, 1, 1, 2, 8, len(data)])
    patch = choose([bytes([choose(range(256))]), b"", data[start:end] * 2, b"9" * 12, b"[" * 2000])
    return data[:start] + patch + data[end:]


def mutate(path, choose):
    """Changes the file in place. A JSON file gets valid checksums, and usually keeps valid syntax."""
    if path.suffix != ".json":
        path.write_bytes(garbled(path.read_bytes(), choose))
    elif choose([True, True, True, False]):
        rewrite(path, restructured(content_of(path), choose))
    else:
        rewrite(path, garbled(json.dumps(content_of(path)).encode(), choose))
