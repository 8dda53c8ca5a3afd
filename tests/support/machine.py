"""Runs programs under real limits of the machine, and measures what the kernel holds."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap

import pytest


def run_with_mount(site, mount, program, *arguments):
    """Like `site.run`, in a new mount namespace in which `mount` has run with these arguments."""
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'mount {mount} && exec "$@"', "sh"]
    return _run_within(wrapper, site, program, arguments)


def run_without_privileges(site, program, *arguments):
    """Like `site.run`, but file permissions apply even to root."""
    wrapper = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else ["env"]
    return _run_within(wrapper, site, program, arguments)


def _run_within(wrapper, site, program, arguments):
    if subprocess.run(["env", *wrapper, "true"], capture_output=True).returncode:
        pytest.skip(f"{wrapper[0]} is not permitted here")
    command = [*wrapper, sys.executable, "-c", textwrap.dedent(program), site.policy_file, *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def cached_bytes(path):
    """Returns how many bytes of the file are in the page cache."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        pages = (ctypes.c_ubyte * -(-len(mapped) // mmap.PAGESIZE))()
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(mapped)), pages) == 0
    return sum(page & 1 for page in pages) * mmap.PAGESIZE


def bytes_under(folder):
    """Returns the space that the files take, with hard links counted once."""
    sizes = {}
    for inner, _, names in os.walk(folder):
        for name in names:
            try:
                found = os.lstat(os.path.join(inner, name))
            except FileNotFoundError:
                continue
            sizes[found.st_ino] = found.st_blocks * 512
    return sum(sizes.values())
