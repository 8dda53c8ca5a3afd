"""The command `tierctl archive`."""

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
    ctx: typer.Context,
    policies: Annotated[list[str] | None, typer.Argument(metavar="POLICY", help="Default: -c.")] = None,
    task: Annotated[str | None, typer.Option(metavar="I/N", help="Run as task I of N, from 0.")] = None,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Copy to the nightly tiers, verify the new copies, and prune.

    Run it every night. It catches up on missed nights, continues after a policy that fails, and is safe
    while a job or another "archive" is running. With --task, several tasks divide the files of each copy,
    and the last one to finish seals the copy and prunes. Under srun, --task defaults to Slurm's task.

    Examples:
      tierctl archive --dry-run
      tierctl archive policies/*.yaml
    """
    own_task = Task.under_slurm(os.environ) if task is None else Task.parse(task)
    results = [_archive(path, own_task, dry_run, as_json) for path in policies or [options.policy_path(ctx)]]
    if as_json:
        render.as_json(results)
    else:
        render.table(["POLICY", "RUN", "COPIED", "DELETED", "RESULT"], map(_row, results))
    statuses = {result["status"] for result in results}
    raise typer.Exit(statuses.pop() if len(statuses) == 1 else 1)


def _archive(path: str, task: Task, dry_run: bool, quiet: bool) -> dict[str, Any]:
    """Archives one run, prints its failures, and returns its entry in the JSON output."""
    unfinished, losses = Result([], [])
    try:
        with changes.tracking(open_run(path), dry_run=dry_run, quiet=quiet) as context:
            unfinished, losses = archive(context, task)
        result: dict[str, Any] = changes.as_data(context) | {"status": 1 if context.failures else 0}
    except Exception as error:  # Whatever is wrong with one run, the others must still be archived.
        failures = [censored(str(error), secrets_in(path))]
        status = error.exit_status if isinstance(error, Error) else 1
        result = {"run": None, "dry_run": dry_run, "actions": [], "failures": failures, "status": status}
    for copy in [] if quiet else unfinished:
        files = f"{render.count(copy.files, 'file')} ({format_size(copy.bytes)}) of {copy.checkpoint}"
        done = f"would send {files} to {copy.tier}" if dry_run else f"has {files} on {copy.tier}"
        render.line(f"task {task} {done}; the copy waits for the other tasks")
    shown = without_password(path)
    for failure in result["failures"]:
        render.error(failure if shown in failure else f"{shown}: {failure}")
    result |= {"task": str(task), "unfinished": [copy._asdict() for copy in unfinished]}
    return {"policy": shown, **result, "lost": list(map(loss_as_data, losses))}


def _row(result: dict[str, Any]) -> list[object]:
    sizes = [action["bytes"] for action in result["actions"] if action["action"] == "copy"]
    deleted = sum(action["action"] == "delete" for action in result["actions"])
    success = "waits for other tasks" if result["unfinished"] else "ok"
    outcome = "FAILED" if result["failures"] else "dry run" if result["dry_run"] else success
    return [result["policy"], result["run"], f"{len(sizes)} ({format_size(sum(sizes))})", deleted, outcome]
