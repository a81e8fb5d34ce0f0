// `python -m benchmarks.costs --int8` writes this. Until then the terms have the values of sm80_int8.inc.
