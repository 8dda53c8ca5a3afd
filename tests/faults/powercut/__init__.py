"""Simulates a power cut after each system call of real commands.

`strace` records the calls, `replay` turns them into changes to a model of the file system, `disk` computes
what a cut can leave, and `inspection` checks each result. `scenario` ties these together.
"""
