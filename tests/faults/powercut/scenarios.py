"""The scenarios that are recorded, and what each acknowledgement in them promises."""

import signal

from faults.powercut.scenario import Scenario

LAST = {"keep": {"last": 1}}


def four_tiers(folder, memory):
    """Two saves through memory; then a pin, a promote and a prune."""
    scenario = Scenario(folder, memory, ["nvme", "shared", "archive"])
    tiers = {
        "host": {"driver": "memory"},
        "nvme": {"driver": "local", **LAST},
        "shared": {"driver": "shared"},
        "archive": {"driver": "fsspec", "promote": "manual"},
    }
    scenario.policy(**tiers)
    scenario.run("""
        import tierctl, torch

        with tierctl.Checkpointer(sys.argv[1]) as ckpt:
            for step in (1, 2):
                ckpt.save(step, {"weights": torch.full((1000,), step)}).wait()
                acknowledge(f"save {step}")
        acknowledge("close")
    """)
    scenario.promise(
        "save 1", "nvme has step 1 or nvme has step 2", "shared has step 1", "shared has the policy"
    )
    scenario.promise("save 2", "nvme has step 2", "shared has step 2")
    scenario.promise("close", "shared has the job's end", gone=["nvme has step 1"])

    scenario.tierctl("pin", 2, "best")
    scenario.promise("pin", "shared has pin best", "nvme has pin best")

    scenario.tierctl("promote", 1, "--to", "archive")
    scenario.promise(
        "promote",
        *(f"archive has {what}" for what in ("step 1", "a hold", "pin best", "the policy")),
        released=["shared has step 1"],
    )

    scenario.policy(**tiers | {"shared": {"driver": "shared", **LAST}})
    scenario.tierctl("prune")
    scenario.promise("prune", gone=["shared has step 1"])
    return scenario


def no_memory_tier(folder, memory):
    """Saves a folder, and then a state large enough for preallocation and direct writes."""
    scenario = Scenario(folder, memory, ["nvme", "lustre"])
    scenario.policy(nvme={"driver": "local", **LAST}, lustre={"driver": "lustre", "compress": "zstd"})
    scenario.run("""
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
    scenario.promise("save 1", "nvme has step 1 or nvme has step 2 or nvme has step 3", "lustre has step 1")
    scenario.promise("save 2", "nvme has step 2 or nvme has step 3", "nvme has step 2 or lustre has step 2")
    scenario.promise("save 3", "nvme has step 3")
    scenario.promise("close", "lustre has step 3", "lustre has the job's end", gone=["nvme has step 2"])
    return scenario


def early_drain(folder, memory):
    """The second save's file is written before it has a name, as that of a large state is."""
    scenario = Scenario(folder, memory, ["nvme"])
    scenario.policy(host={"driver": "memory"}, nvme={"driver": "local", **LAST})
    scenario.run("""
        import glob, time, tierctl, torch
        from tierctl.engine.save import saver

        def is_written(path):
            try:
                return "/#" in os.readlink(path) and any(open(path, "rb").read())
            except FileNotFoundError:
                return False

        class Reporter(saver.SlotReporter):
            def linked(self, name):
                self.filled(self._size)
                while not any(map(is_written, glob.glob(f"/proc/{mover}/fd/*"))):
                    time.sleep(0.01)
                super().linked(name)

        with tierctl.Checkpointer(sys.argv[1]) as ckpt:
            for step in (1, 2):
                ckpt.save(step, {"weights": torch.full((1000,), step)})
                ckpt.wait()
                acknowledge(f"save {step}")
                mover = ckpt._runtime.mover._process.popen.pid
                saver.MIN_SIZE, saver.SlotReporter = 0, Reporter
    """)
    scenario.promise("save 1", "nvme has step 1 or nvme has step 2")
    scenario.promise("save 2", "nvme has step 2", gone=["nvme has step 1"])
    return scenario


def components(folder, memory):
    """Two saves share a base, and a third has another. Checkpoints age into their weights."""
    scenario = Scenario(folder, memory, ["nvme", "shared"])
    tiers = {"nvme": {"driver": "local", **LAST}, "shared": {"driver": "shared", **LAST}}
    tiers["shared"]["keep_weights"] = {"last": 2}
    scenario.policy({"incremental": True}, **tiers)
    scenario.run("""
        import tierctl, torch

        model = torch.nn.Linear(1000, 300)
        model.weight.requires_grad_(False)
        with tierctl.Checkpointer(sys.argv[1]) as ckpt:
            for step in (1, 2, 3):
                model.weight.fill_(step // 3)
                ckpt.save(step, {"model": model, "weights": torch.full((1000,), step)}).wait()
                acknowledge(f"save {step}")
        acknowledge("close")
    """)
    assert len(list(folder.glob("disks/shared/*/run/base-*"))) == 2
    scenario.promise("save 1", first := "shared has weights 1 or shared has weights 3")
    scenario.promise("save 2", "shared has step 2 or shared has step 3", "shared has weights 2")
    scenario.promise("save 3", "nvme has step 3", "shared has step 3", released=[first])
    scenario.promise("close", gone=["shared has step 2", "shared has weights 1", "nvme has weights 2"])
    return scenario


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
    """Kills a promote, so that the next command finds a name that no process has synced."""
    scenario = Scenario(folder, memory, ["shared", "archive"])
    scenario.policy(shared={"driver": "shared", **LAST}, archive={"driver": "shared", "promote": "manual"})
    for step in (1, 2):
        (folder / f"checkpoint-{step}").mkdir()
        (folder / f"checkpoint-{step}/weights").write_text(f"step {step}")
    scenario.tierctl("import", folder / "checkpoint-1", folder / "checkpoint-2", "--settle", 0)
    scenario.promise("import", "shared has step 1 or archive has step 1", "shared has step 2")
    scenario.run(_PROMOTE_UNTIL.format(call=call, condition=condition), status=-signal.SIGKILL)
    scenario.tierctl("promote", 1, "--to", "archive")
    scenario.promise("promote", "archive has step 1", "archive has a hold")
    scenario.tierctl("prune")
    scenario.promise("prune", gone=["shared has step 1"])
    return scenario
