"""Describes the copies that are not visible from this node: those on the tiers of a job's other nodes."""

from collections.abc import Collection
from typing import NamedTuple

from tierctl.errors import Unreachable
from tierctl.policies.config.schema import Policy
from tierctl.tiers import layout
from tierctl.tiers.format.leases import node_name
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Start
from tierctl.tiers.inventory import Inventory

_MAX_NODES_SHOWN = 4


class HiddenTiers(NamedTuple):
    """The per-node tiers of a job, and the job's nodes whose copies are not visible from this node."""

    tiers: list[str]
    nodes: list[str]
    is_on_job_node: bool
    """Whether this node is one of the job's nodes. If it is not, it sees none of the copies on `tiers`."""

    def __str__(self) -> str:
        tiers = f"tier{'s' * (len(self.tiers) > 1)} " + ", ".join(f'"{name}"' for name in self.tiers)
        nodes = f"{'other ' * self.is_on_job_node}node{'s' * (len(self.nodes) > 1)}"
        names = ", ".join(self.nodes[:_MAX_NODES_SHOWN])
        if (more := len(self.nodes) - _MAX_NODES_SHOWN) > 0:
            names += f" and {more} more"
        return f"what is stored on the {tiers} of the job's {nodes} ({names}) is not visible from this node"


def hidden_tiers(policy: Policy, inventory: Inventory, checkpoint: str | None = None) -> HiddenTiers | None:
    """The per-node tiers and the other nodes of the job that saved `checkpoint`, by default the newest job.

    Returns None if the policy has no per-node tier, or if the job is not known to have had another node.
    """
    job = inventory.marks.newest_start("job")
    if checkpoint:
        generation = layout.parse_id(checkpoint)[1].generation
        jobs = (start for start in inventory.marks.starts_since(generation) if start.by == "job")
        job = next((start for start in jobs if start.generation == generation), None)
    nodes = _nodes_of(job) if job else ()
    here = node_name()
    tiers = [tier.name for tier in policy.tiers if tier.per_node]
    others = [node for node in nodes if node != here]
    return HiddenTiers(tiers, others, here in nodes) if tiers and others else None


def require_overlap_with_previous_job(policy: Policy, inventory: Inventory, nodes: Collection[str]) -> None:
    """Raise Unreachable if the previous job's checkpoints may be on nodes that this job does not have.

    A job on `nodes` calls this when it finds no checkpoint. It raises only if the two jobs share no node.
    """
    hidden = hidden_tiers(policy, inventory)
    if hidden and not hidden.is_on_job_node and {*hidden.nodes}.isdisjoint(nodes):
        raise Unreachable(
            f'the run "{policy.run}" has saved before, but {hidden}. Restart there, or run "tierctl promote '
            f'--to {policy.home.name}" on each; if those nodes are gone, give the policy another "run"'
        )


def should_have_reached_home(policy: Policy, inventory: Inventory, checkpoint: str) -> bool:
    """Whether a pinned checkpoint should by now have been sent from its nodes to the home tier.

    Jobs copy pinned checkpoints first, so it should be there once its job has finished, or once home has a
    checkpoint of a later generation. That applies only to a shared home tier with `promote: auto`.
    """
    home, generation = policy.home, layout.parse_id(checkpoint)[1].generation
    if home.per_node or home.promote != "auto":
        return False
    outcomes = {
        end.outcome for end in inventory.marks.finishes_since(generation) if end.generation == generation
    }
    at_home = (copy.position.generation for copy in inventory[home.name].copies.values())
    return outcomes == {"finished"} or any(other > generation for other in at_home)


def jobs_ran_only_elsewhere(inventory: Inventory) -> bool:
    """Whether the run has had jobs, and none of them ran on this node."""
    jobs, here = _job_starts(inventory), node_name()
    return bool(jobs) and not any(here in _nodes_of(job) for job in jobs)


def describe_share(share: Manifest) -> str:
    """Describe the parts in a share, like "ranks 0-3 of 8 and replicas of 4-7"."""
    held = f"rank{'s' * (len(share.held or ()) != 1)} {layout.format_ranges(share.held or ())}"
    replicas = f"replicas of {layout.format_ranges(share.spare)}" if share.spare else ""
    return " and ".join(filter(None, [f"{held} of {len(share.parts)}" if share.held else "", replicas]))


def _job_starts(inventory: Inventory) -> list[Start]:
    return [start for start in inventory.marks.of(Start) if start.by == "job"]


def _nodes_of(job: Start) -> tuple[str, ...]:
    return job.nodes or ((job.node,) if job.node else ())
