"""The operations behind the commands. They act on a run and return data; `tierctl.tools` prints it."""
