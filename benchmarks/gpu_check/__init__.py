"""`make gpu-check`: runs the tests, a resume and a benchmark on a GPU in eight minutes, with one report."""
