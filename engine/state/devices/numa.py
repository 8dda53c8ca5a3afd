"""Finds the NUMA node that a GPU is attached to."""

import os
from dataclasses import dataclass
from pathlib import Path

from tierctl.tiers.util.log import ignoring, log


@dataclass(frozen=True)
class NumaNode:
    number: int
    cpus: frozenset[int]


def numa_node_at(pci_device: Path) -> NumaNode | None:
    """Returns the node of the device that has this folder in sysfs, or None if Linux does not know it."""
    with ignoring(OSError, ValueError, doing=f"reading the NUMA node of {pci_device}"):
        if (number := int((pci_device / "numa_node").read_text())) >= 0:
            mask = int((pci_device / "local_cpus").read_text().replace(",", ""), 16)
            return NumaNode(number, frozenset(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1))
    return None


def advise_binding(gpu: str, node: NumaNode) -> None:
    """Logs advice if this process may run away from its GPU, and a warning if it can run nowhere else."""
    allowed = os.sched_getaffinity(0)
    if not node.cpus or allowed <= node.cpus:
        return
    advice = 'bind each rank to its GPU\'s node, as "torchrun --numa-binding=node" does'
    if allowed & node.cpus:
        log.info(
            "%s is on NUMA node %d, but this process may run on others too; %s", gpu, node.number, advice
        )
    else:
        problem = "but this process may only run on others, which slows its saves"
        log.warning("%s is on NUMA node %d, %s; %s", gpu, node.number, problem, advice)
