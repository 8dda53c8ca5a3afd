"""Brings the ranks' reports of their plans to rank 0. Of equal reports, only one is sent.

A report lists every tensor of its rank, and in a large job most ranks have the same ones.
"""

from collections.abc import Callable
from typing import Any

from tierctl.engine.distributed.errors import group_ranks
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.state.restore.broadcast import Proposal
from tierctl.engine.state.restore.verdict import Report

Judge = Callable[[list[Report], list[list[int]], list[Proposal]], dict[str, Any]]
"""Decides from the distinct reports, the ranks that made each, and every rank's proposal."""


def judge_on_rank_0(
    ranks: RankGroup, what: str, report: Callable[[], Report], judge: Judge
) -> dict[str, Any]:
    """Returns the decision of `judge` on every rank. It takes a second collective if the reports differ."""
    own: Report
    classes: list[list[int]] = []
    proposals: list[Proposal] = []

    def report_digest() -> list[Any]:
        nonlocal own
        own = report()
        return [own.proposal, own.digest() if ranks.size > 1 else ""]

    def judge_or_choose_senders(entries: list[Any]) -> dict[str, Any]:
        proposals.extend(proposal for proposal, _ in entries)
        classes.extend(group_ranks(enumerate(digest for _, digest in entries)).values())
        if len(classes) == 1:
            return judge([own], classes, proposals)
        return {"senders": ranks.large_values.offer("senders", [members[0] for members in classes])}

    def whole_report() -> Report | None:
        return own if ranks.rank in ranks.large_values.fetch(decision["senders"]) else None

    def judge_all(entries: list[Any]) -> dict[str, Any]:
        return judge([Report.parse(entries[members[0]]) for members in classes], classes, proposals)

    decision: dict[str, Any] = ranks.collective(what, report_digest, judge_or_choose_senders)
    return ranks.collective(what, whole_report, judge_all) if "senders" in decision else decision
