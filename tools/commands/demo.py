"""The command `tierctl demo`."""


def command() -> None:
    """Train a small model, kill it twice, and resume it exactly.

    It works in temporary folders, and needs no GPU, server or policy.

    Examples:
      tierctl demo
    """
    from tierctl.tools.demo.walkthrough import run_demo

    run_demo()
