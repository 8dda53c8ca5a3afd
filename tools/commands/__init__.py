"""The commands of `tierctl`, one module each.

To add a command, write a module of that name with a function `command`, and add the name to `GROUPS`. The
function's parameters are the command's arguments and options. Its docstring is the help: a summary on the
first line, then any details, then a last paragraph that begins with "Examples:".
"""

# The headings of "tierctl --help", each with its commands.
GROUPS = {
    "Get started": ("init", "check", "demo", "schema"),
    "Inspect a run": ("ls", "show", "status", "log", "report"),
    "Copy checkpoints": ("restore", "export", "import", "promote", "archive"),
    "Choose what to keep and where to resume": ("pin", "unpin", "annotate", "rollback"),
    "Free space": ("prune", "clean", "rm"),
    "Test that a run can be restored": ("verify", "drill"),
    "Plan capacity": ("size", "simulate", "bench"),
}
