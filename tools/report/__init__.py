"""Builds a self-contained HTML page about a run or about simulations.

`from_run` and `from_simulation` gather a `Content`, and `pages` fills the templates with it. The templates
call `charts` and `tables`.
"""
