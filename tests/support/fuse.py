"""A real FUSE mount that never answers, as sshfs does once its server has frozen."""

import atexit
import ctypes
import os
import struct
import threading
from contextlib import suppress

_INIT, _PROTOCOL = 26, (7, 31)


def mount_frozen(path):
    """Mounts the file system until this process ends. Call it as root of a mount namespace.

    Requests are taken from the kernel and left unanswered, so that their callers cannot be killed.
    """
    device = os.open("/dev/fuse", os.O_RDWR)
    atexit.register(os.close, device)  # Or a thread of this process that is stuck there would keep it open.
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0".encode()
    if ctypes.CDLL(None, use_errno=True).mount(b"frozen", os.fsencode(path), b"fuse", 0, options):
        raise OSError(ctypes.get_errno(), "cannot mount")

    def swallow():
        with suppress(OSError):
            while True:
                _, operation, unique = struct.unpack_from("=IIQ", os.read(device, 1 << 20))
                if operation == _INIT:
                    os.write(device, struct.pack("=IiQII56x", 80, 0, unique, *_PROTOCOL))

    threading.Thread(target=swallow, daemon=True).start()
