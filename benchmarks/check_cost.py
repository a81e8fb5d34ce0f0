"""The time and memory that `onnxfuse optimize` takes with its check.

    python -m benchmarks.check_cost MODEL [OPTION ...]

Memory is the most that the command and its child process held together, sampled every 10 ms.
"""

import contextlib
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MIB = 1 << 20


def resident_bytes(process: int) -> list[int]:
    """Of the process, then of each that it started."""
    with contextlib.suppress(OSError):
        pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
        children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
        below = [size for child in children for size in resident_bytes(int(child))]
        return [pages * resource.getpagesize(), *below]
    return [0]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "onnxfuse", "optimize", *sys.argv[1:]]
        start, together, alone = time.perf_counter(), 0, 0
        with subprocess.Popen([*command, "-o", f"{folder}/fused.onnx"]) as process:
            while process.poll() is None:
                sizes = resident_bytes(process.pid)
                together, alone = max(together, sum(sizes)), max(alone, *sizes)
                time.sleep(0.01)
    times = os.times()
    print(
        f"{time.perf_counter() - start:.1f} s on {len(os.sched_getaffinity(0))} cores "
        f"({times.children_user + times.children_system:.1f} s of CPU time); "
        f"{together / MIB:,.0f} MiB together, {alone / MIB:,.0f} MiB in one process"
    )


if __name__ == "__main__":
    main()
