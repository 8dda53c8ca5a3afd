"""`python -m tierctl`."""

from tierctl.tools.cli import main

main()
