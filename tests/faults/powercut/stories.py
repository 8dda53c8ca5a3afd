"""What is recorded, and what each acknowledgement in it promises."""

import signal

from faults.powercut.story import Story

LAST = {"keep": {"last": 1}}


def four_tiers(folder, memory):
    """Two saves through memory; then a pin, a promote and a prune."""
    story = Story(folder, memory, ["nvme", "shared", "archive"])
    tiers = {
        "host": {"driver": "memory"},
        "nvme": {"driver": "local", **LAST},
        "shared": {"driver": "shared"},
        "archive": {"driver": "fsspec", "promote": "manual"},
    }
    story.policy(**tiers)
    story.run("""
        import tierctl, torch

        with tierctl.Checkpointer(sys.argv[1]) as ckpt:
            for step in (1, 2):
                ckpt.save(step, {"weights": torch.full((1000,), step)}).wait()
                acknowledge(f"save {step}")
        acknowledge("close")
    """)
    story.promise(
        "save 1", "nvme has step 1 or nvme has step 2", "shared has step 1", "shared has the policy"
    )
    story.promise("save 2", "nvme has step 2", "shared has step 2")
    story.promise("close", "shared has the job's end", gone=["nvme has step 1"])

    story.tierctl("pin", 2, "best")
    story.promise("pin", "shared has pin best", "nvme has pin best")

    story.tierctl("promote", 1, "--to", "archive")
    story.promise(
        "promote",
        *(f"archive has {what}" for what in ("step 1", "a hold", "pin best", "the policy")),
        released=["shared has step 1"],
    )

    story.policy(**tiers | {"shared": {"driver": "shared", **LAST}})
    story.tierctl("prune")
    story.promise("prune", gone=["shared has step 1"])
    return story


def no_memory_tier(folder, memory):
    """A folder, and then a state that takes reserved space and direct writes, in a tier that keeps one."""
    story = Story(folder, memory, ["nvme", "lustre"])
    story.policy(nvme={"driver": "local", **LAST}, lustre={"driver": "lustre", "compress": "zstd"})
    story.run("""
        import tierctl, torch

        with tierctl.Checkpointer(sys.argv[1]) as ckpt:
            with ckpt.save_dir(1) as folder:
                (folder / "model").mkdir()
                (folder / "model/weights").write_bytes(b"never synced by its writer")
            ckpt.wait()
            acknowledge("save 1")
            ckpt.save(2, {"weights": torch.full((1_100_000,), 2)}).wait("nvme")
            acknowledge("save 2")
            ckpt.save(3, {"weights": torch.full((1000,), 3)}).wait("nvme")
            acknowledge("save 3")
        acknowledge("close")
    """)
    story.promise("save 1", "nvme has step 1 or nvme has step 2 or nvme has step 3", "lustre has step 1")
    story.promise("save 2", "nvme has step 2 or nvme has step 3", "nvme has step 2 or lustre has step 2")
    story.promise("save 3", "nvme has step 3")
    story.promise("close", "lustre has step 3", "lustre has the job's end", gone=["nvme has step 2"])
    return story


_PROMOTE_UNTIL = """
    import signal
    from tierctl.tools.cli import main

    def then_killed(path, *rest, call=os.{call}):
        call(path, *rest)
        if {condition}:
            os.kill(os.getpid(), signal.SIGKILL)

    os.{call} = then_killed
    sys.argv[1:] = ["-c", sys.argv[1], "promote", "1", "--to", "archive"]
    main()
"""


def killed_after_making_a_folder(folder, memory):
    return _after_a_killed_promote(folder, memory, "mkdir", 'path.endswith("archive/checkpoints/run")')


def killed_after_renaming_the_manifest(folder, memory):
    return _after_a_killed_promote(folder, memory, "rename", 'rest[0].endswith("/manifest.json")')


def _after_a_killed_promote(folder, memory, call, condition):
    """The next command finds a name that nobody has synced."""
    story = Story(folder, memory, ["shared", "archive"])
    story.policy(shared={"driver": "shared", **LAST}, archive={"driver": "shared", "promote": "manual"})
    for step in (1, 2):
        (folder / f"checkpoint-{step}").mkdir()
        (folder / f"checkpoint-{step}/weights").write_text(f"step {step}")
    story.tierctl("import", folder / "checkpoint-1", folder / "checkpoint-2", "--settle", 0)
    story.promise("import", "shared has step 1 or archive has step 1", "shared has step 2")
    story.run(_PROMOTE_UNTIL.format(call=call, condition=condition), status=-signal.SIGKILL)
    story.tierctl("promote", 1, "--to", "archive")
    story.promise("promote", "archive has step 1", "archive has a hold")
    story.tierctl("prune")
    story.promise("prune", gone=["shared has step 1"])
    return story
