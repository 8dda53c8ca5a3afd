"""tierctl demo"""


def command() -> None:
    """Train a small transformer, kill it twice, and resume it exactly. Needs no GPU, server or policy."""
    from tierctl.tools.demo.story import tell

    tell()
