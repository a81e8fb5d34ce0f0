"""Runs models in a process of their own, where a crash or another ONNX Runtime does no harm."""

import os
import pickle
import subprocess
import sys

import onnxruntime as ort


def run_separately(jobs, library=None, rewrites=False, **environment):
    """Runs each `(label, model bytes, feeds)`. Each gives its float32 outputs or its error."""
    result = subprocess.run(
        [sys.executable, "-P", __file__],
        input=pickle.dumps((jobs, library, rewrites)),
        capture_output=True,
        env=os.environ | environment,
    )
    if result.returncode:
        log = result.stderr.decode(errors="replace")
        raise ChildProcessError(f"exit code {result.returncode} on {log.rpartition('Job: ')[2]}")
    return pickle.loads(result.stdout)


def _run(model, feeds, library, rewrites):
    options = ort.SessionOptions()
    if not rewrites:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    # Each tensor gets an allocation of its own, so that a sanitizer knows where it ends.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
    if library:
        options.register_custom_ops_library(library)
    session = ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)
    values = {name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
    outputs = session.run_with_ort_values(None, values)
    return [y.numpy() for y in outputs if y.data_type() == "tensor(float)"]


def _main():
    jobs, library, rewrites = pickle.load(sys.stdin.buffer)
    ort.set_default_logger_severity(4)
    outcomes = []
    for label, model, feeds in jobs:
        print("Job:", label, file=sys.stderr, flush=True)
        try:
            outcomes.append(_run(model, feeds, library, rewrites))
        except Exception as error:
            outcomes.append(str(error))
    pickle.dump(outcomes, sys.stdout.buffer)


if __name__ == "__main__":
    _main()
