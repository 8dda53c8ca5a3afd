"""`make gpu-check`: the tests, a resume and a benchmark on a GPU, within eight minutes and in one report."""
