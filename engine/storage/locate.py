"""Opens a run from a policy, from the folder or URL of its checkpoints, or from one checkpoint's folder."""

import os
from collections.abc import Collection

from tierctl.engine.storage.run import Run, is_in_a_run
from tierctl.errors import NotFound
from tierctl.policies.config.load import PolicySource, load_policy, parse_policy
from tierctl.policies.planning.lineage import Name, is_latest
from tierctl.tiers import layout
from tierctl.tiers.driver import Options, ReadAt
from tierctl.tiers.drivers.posix import SharedDriver
from tierctl.tiers.format import document
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.inventory import Inventory, Listing
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.urls import split_last, without_password


def open_run(source: PolicySource) -> Run:
    """Open a run. A run's folder or URL acts as a policy with that one tier, which keeps everything."""
    if not isinstance(source, str | os.PathLike):
        return Run(load_policy(source))
    location = os.path.expanduser(source)
    if "://" not in location:
        if not os.path.isdir(location):
            return Run(load_policy(location))
        location = os.path.abspath(location)
        if not any(map(is_in_a_run, os.listdir(location))):
            raise NotFound(f"{location} holds no checkpoints; a run's folder is <tier path>/<run>")
    elif location.endswith(f"/{layout.POLICY}"):
        return _open_stored_policy(location)
    path, run = split_last(location.replace("$", "$$"))
    tier = {"name": "here", "driver": driver_for(location), "path": path or "/", "promote": "manual"}
    return Run(load_policy({"run": run, "tiers": [tier]}), ad_hoc=True)


def driver_for(location: str) -> str:
    """The name of the driver that reads a path or a URL which no policy describes."""
    return "s3" if location[:5].lower() == "s3://" else "fsspec" if "://" in location else "shared"


def _open_stored_policy(url: str) -> Run:
    """Open the run of a policy.yaml on a tier.

    A stored policy has no passwords, so that tier gets the password in `url`.
    """
    stored_on = open_run(url.removesuffix(layout.POLICY))
    policy = parse_policy(stored_on.home.read(layout.POLICY), without_password(url))
    path = stored_on.policy.home.path
    tiers = tuple(
        tier.model_copy(update={"path": path}) if tier.path == without_password(path) else tier
        for tier in policy.tiers
    )
    return Run(policy.model_copy(update={"tiers": tiers}))


class _OneFolder(SharedDriver):
    """A driver that presents one checkpoint's folder, whatever its name, as if it were inside a run.

    The folders of its components lie beside it.
    """

    def __init__(self, folder: str) -> None:
        parent, self._own = os.path.split(folder)
        super().__init__(parent, Options())
        self.components: Collection[str] = ()

    def open(self, name: str) -> ReadAt:
        _, id, inner = name.split("/", 2)
        return super().open(f"{id if id in self.components else self._own}/{inner}")


def open_checkpoint_folder(source: PolicySource) -> tuple[Tier, Manifest] | None:
    """If `source` is one checkpoint's folder, return a tier for reading it and its manifest."""
    if not isinstance(source, str | os.PathLike):
        return None
    folder = os.path.abspath(os.path.expanduser(source))
    path = os.path.join(folder, layout.MANIFEST)
    if not os.path.isfile(path):
        return None
    real = os.path.realpath(folder)  # A link such as "best" may lie elsewhere than the components.
    tier = Tier("here", driver := _OneFolder(real), "run", None)
    manifest = document.decode(Manifest, tier.read(f"checkpoint/{layout.MANIFEST}"), path)
    driver.components = manifest.components
    if absent := [id for id in manifest.components if not os.path.isdir(os.path.join(driver.path, id))]:
        raise NotFound(
            f"{folder} keeps some of its tensors in {' and '.join(absent)}, which {driver.path} lacks; copy "
            'that too, or make one complete folder with "tierctl restore --to DIR"'
        )
    return tier, manifest


class _FolderRun(Run):
    """A run that consists of one checkpoint's folder."""

    is_one_folder = True

    def __init__(self, tier: Tier, checkpoint: Manifest, folder: PolicySource) -> None:
        settings = {"name": tier.name, "driver": "shared", "path": "/", "promote": "manual"}
        super().__init__(load_policy({"run": tier.run, "tiers": [settings]}), ad_hoc=True)
        self.tiers[tier.name] = tier
        self._checkpoint = checkpoint
        self._folder = folder

    def listing(self, tier: str) -> Listing:
        return Listing(copies={self._checkpoint.id: self._checkpoint})

    def resolve(self, inventory: Inventory, name: Name) -> Manifest:
        return self.resolve_or_weights(inventory, name)

    def resolve_or_weights(self, inventory: Inventory, name: Name) -> Manifest:
        found = self._checkpoint
        if not is_latest(name) and str(name) not in (found.id, found.checkpoint_id, str(found.step)):
            raise NotFound(f"{self._folder} holds step {found.step}, not {name}")
        return found


def open_source(source: PolicySource) -> Run:
    """Open a policy, a run's folder or URL, or one checkpoint's folder, for reading."""
    single = open_checkpoint_folder(source)
    return _FolderRun(*single, source) if single else open_run(source)
