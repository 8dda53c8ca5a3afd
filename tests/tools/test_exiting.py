"""Commands end, and take signals, on a machine with a frozen mount."""

import os

import pytest

from support.machine import run_with_mount

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.access("/dev/fuse", os.R_OK | os.W_OK), reason="there is no FUSE here"),
]

PROGRAM = """
    import os, signal, subprocess, sys
    import psutil
    from support.fuse import mount_frozen
    from support.waiting import wait_for

    mount_frozen(sys.argv[2])
    tierctl = [sys.executable, "-m", "tierctl", "-c", sys.argv[1]]
    done = subprocess.run([*tierctl, "check"], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "FAILED" in done.stdout and "no answer" in done.stderr, done

    for number, status in ((signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGKILL, -9)):
        command = subprocess.Popen([*tierctl, "status"], env=os.environ | {"WAIT": "1h"})
        wait_for(psutil.Process(command.pid).children, "the command to start")
        (child,) = psutil.Process(command.pid).children()
        wait_for(lambda: child.num_threads() > 1, "the command to touch the mount")
        command.send_signal(number)
        assert command.wait(60) == status
        wait_for(lambda: not child.is_running() or child.status() == "zombie", "its main thread to end")
"""


def test_a_command_exits_with_its_status_though_a_thread_is_stuck(site):
    point = site.folder / "frozen"
    point.mkdir()
    site.policy(nvme={}, lustre={"path": str(point / "ckpt"), "timeout": "${WAIT:-200ms}"})
    run_with_mount(site, f"-t tmpfs none {point}", PROGRAM, point)


OTHER_TIER = """
    import sys
    import pytest
    from support.fuse import mount_frozen
    from tierctl import Unreachable, load_policy
    from tierctl.engine.storage.run import Run

    mount_frozen(sys.argv[2])
    tiers = Run(load_policy(sys.argv[1])).tiers
    with pytest.raises(Unreachable, match="no answer"):
        tiers["lustre"].list_folder()
    tiers["nvme"].write("file", b"data")
    assert tiers["nvme"].read("file") == b"data"
"""


def test_a_first_call_that_is_stuck_does_not_hold_up_another_tier(site):
    point = site.folder / "frozen"
    point.mkdir()
    site.policy(nvme={"timeout": "10s"}, lustre={"path": str(point / "ckpt"), "timeout": "500ms"})
    run_with_mount(site, f"-t tmpfs none {point}", OTHER_TIER, point)
