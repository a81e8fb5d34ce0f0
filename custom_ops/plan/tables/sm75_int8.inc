// `python -m benchmarks.costs` writes this. Until then the terms have the values of sm80.inc.
