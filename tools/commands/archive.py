"""tierctl archive"""

import os
from typing import Annotated, Any

import typer

from tierctl.engine.operations.archive import Result, archive
from tierctl.engine.operations.archive_tasks import Task
from tierctl.engine.storage.locate import open_run
from tierctl.errors import Error
from tierctl.policies.config.units import format_size
from tierctl.tiers.util.urls import censored, secrets_in, without_password
from tierctl.tools import changes, options, render
from tierctl.tools.views.checkpoints import loss_as_data


def command(
    context: typer.Context,
    policies: Annotated[list[str] | None, typer.Argument(metavar="[POLICY]...", help="Default: -c.")] = None,
    task: Annotated[
        str | None,
        typer.Option(metavar="I/N", help="Be task I, from 0, of N. Default: as srun says."),
    ] = None,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """The nightly job: fill the nightly tiers, verify what is new, and prune.

    It catches up missed nights, goes on past a policy that fails, and is safe beside a running
    job and beside itself. Several tasks divide each copy's files, and the last of them seals and prunes.
    """
    own = Task.under_slurm(os.environ) if task is None else Task.parse(task)
    reports = [_archive(path, own, dry_run, as_json) for path in policies or [options.policy_path(context)]]
    if as_json:
        render.as_json(reports)
    else:
        render.table(["POLICY", "RUN", "COPIED", "DELETED", "RESULT"], map(_summary, reports))
    statuses = {report["status"] for report in reports}
    raise typer.Exit(statuses.pop() if len(statuses) == 1 else 1)


def _archive(path: str, task: Task, dry_run: bool, quiet: bool) -> dict[str, Any]:
    report: dict[str, Any]
    unfinished, losses = Result([], [])
    try:
        with changes.operating(open_run(path), dry_run=dry_run, quiet=quiet) as operator:
            unfinished, losses = archive(operator, task)
        report = changes.account(operator) | {"status": 1 if operator.failures else 0}
    except Exception as error:  # Whatever is wrong with one run, the others need their night.
        status = error.exit_status if isinstance(error, Error) else 1
        report = {
            "run": None,
            "dry_run": dry_run,
            "actions": [],
            "failures": [censored(str(error), secrets_in(path))],
            "status": status,
        }
    for copy in [] if quiet else unfinished:
        portion = f"{render.count(copy.files, 'file')} ({format_size(copy.bytes)}) of {copy.checkpoint}"
        done = f"would send {portion} to {copy.tier}" if dry_run else f"has {portion} on {copy.tier}"
        render.line(f"task {task} {done}; the copy waits for the rest")
    shown = without_password(path)
    for failure in report["failures"]:
        render.error(failure if shown in failure else f"{shown}: {failure}")
    return {
        "policy": shown,
        **report,
        "task": str(task),
        "unfinished": [copy._asdict() for copy in unfinished],
        "lost": list(map(loss_as_data, losses)),
    }


def _summary(report: dict[str, Any]) -> list[object]:
    sizes = [action["bytes"] for action in report["actions"] if action["action"] == "copy"]
    deleted = sum(action["action"] == "delete" for action in report["actions"])
    success = "waits for other tasks" if report["unfinished"] else "ok"
    result = "FAILED" if report["failures"] else "dry run" if report["dry_run"] else success
    return [report["policy"], report["run"], f"{len(sizes)} ({format_size(sum(sizes))})", deleted, result]
