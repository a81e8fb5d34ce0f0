"""Times onnxfuse beside ONNX Runtime and torch.compile, in one run on one GPU.

    python -m benchmarks.suite [CASE ...] [--output results.json]

A case is NAME:BATCH or FILE.onnx:1x3x640x640, or one of the groups `suite`, `wide` and `others`.
It may end in :tf32; in :script or :dynamo, for a float32 export that onnxfuse converts to fp16; or
in :diffusion, for ONNX Runtime's diffusion optimizer. Needs torch, torchvision and timm, and for
the wide suite transformers, diffusers and monai. Building the contenders is what takes time, so
each case builds in processes of its own, and then they take turns on an idle GPU.
"""

import argparse
import json
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Lock
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
import onnxruntime as ort
import torch

import onnxfuse
from benchmarks import contenders, tables
from benchmarks.networks import SUITE, Case, parse_cases, unfused_model
from benchmarks.timeline import shares, timeline
from benchmarks.turns import medians_ms
from onnxfuse.harness.runner import Runner
from onnxfuse.passes.target import chain_kernels
from onnxfuse.runtime import native

# A job builds, yields once, and then yields what it measures.
Job = Callable[[Case, argparse.Namespace, Lock], Iterator[dict[str, Any]]]
Task = tuple[Job, Case]


def traced(model: onnx.ModelProto, feeds: dict[str, Any]) -> list[native.Launch]:
    runner = Runner(model, "cuda")
    with native.trace() as launches:
        runner.run(feeds)
    return launches


def onnx_job(case: Case, options: argparse.Namespace, _: Lock) -> Iterator[dict[str, Any]]:
    model = unfused_model(case)
    feeds = contenders.input_of(model, case)
    shapes = dict.fromkeys(feeds, case.shape)
    given = {"shapes": shapes, "precision": "fp16" if case.is_converted else "keep"}
    fused = onnxfuse.optimize(model, **given).model
    apart = onnxfuse.optimize(model, **given, block_fusion=False).model
    with mock.patch.object(chain_kernels, "takes", return_value=False):
        unchained = options.chains and onnxfuse.optimize(model, **given).model
    launches = traced(fused, feeds)
    convs = [launch for launch in traced(apart, feeds) if launch.problem]
    facts: dict[str, Any] = {
        "failures": {},
        "floor": sum(tables.floor_ms(conv.flops, conv.bytes, case.precision) for conv in convs),
        "general_kernel_launches": sum(launch.kernel == "direct" for launch in launches),
    }
    runs = {"onnxfuse_apart": contenders.replayed(apart, feeds)}
    # A graph keeps the kernels of the family that it was captured under.
    for family in (os.environ.get("ONNXFUSE_FAMILY", ""), *options.families):
        suffix = f"_{family}" if family in options.families else ""
        with mock.patch.dict(os.environ, ONNXFUSE_FAMILY=family):
            if options.parity:
                verification = onnxfuse.verify(model, fused, device="cuda")
                facts[f"parity{suffix}"] = verification.status
                if not verification.passed:
                    facts["failures"][f"parity{suffix}"] = verification.reason
            runs[f"onnxfuse{suffix}"] = contenders.replayed(fused, feeds)
            if unchained:
                runs[f"onnxfuse{suffix}_unchained"] = contenders.replayed(unchained, feeds)
    if options.hosts and case.model in SUITE:
        runs["onnxfuse_no_graph"] = contenders.bound_session(fused, feeds, {})
        runs["onnxfuse_no_library"] = contenders.bound_session(fused, feeds, {}, library=False)
    has_peers = options.peers and not case.is_converted
    for name, settings in contenders.ORT_SETTINGS.items() if has_peers else ():
        try:
            runs[name] = contenders.bound_session(model, feeds, settings)
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            facts["failures"][name] = str(error)[:300]
    yield {}
    if options.tune:
        tuned = onnxfuse.tune(fused, inputs=feeds).model
        runs["onnxfuse_tuned"] = contenders.replayed(tuned, feeds)
    times = medians_ms(runs)
    if options.profile:
        facts["shares"] = shares(timeline(runs["onnxfuse"]))
    yield {**facts, **times}


def torch_job(case: Case, _: argparse.Namespace, quiet: Lock) -> Iterator[dict[str, Any]]:
    run = contenders.compiled(case, quiet)
    yield {}
    yield medians_ms({"torch_compile": run})


def work(job: Job, case: Case, options: argparse.Namespace, quiet: Lock, pipe: Connection) -> None:
    torch.set_num_threads(2)
    try:
        messages = job(case, options, quiet)
        pipe.send(next(messages))
        pipe.recv()
        pipe.send(next(messages))
        pipe.poll(None)  # freeing the GPU's memory now would disturb the next one's turn
    except Exception:
        print(f"{case}: {traceback.format_exc()}", file=sys.stderr)


def waves(tasks: list[Task], peers: bool) -> Iterator[list[Task]]:
    """Groups of tasks whose processes fit in the GPU's memory together, by a rough estimate."""
    room = 0.8 * torch.cuda.get_device_properties().total_memory
    wave: list[Task] = []
    used = 0.0
    for job, case in tasks:
        has_peers = job is onnx_job and peers and not case.is_converted
        size = 1.5e9 + case.scale * (700 if has_peers else 150)
        if wave and used + size > room:
            yield wave
            wave, used = [], 0.0
        wave.append((job, case))
        used += size
    yield wave


def measure(cases: list[Case], options: argparse.Namespace) -> Iterator[list[dict[str, Any]]]:
    """Yields the results so far after each job, so that a stopped run loses none."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.suite"])
    quiet = context.Lock()
    rows = {case: {**asdict(case), "model": case.name} for case in cases}
    tasks: list[Task] = [
        (torch_job, case)
        for case in cases
        if options.peers
        and options.torch
        and (case.model in SUITE or case.is_wide)
        and not case.source
    ]
    tasks += [(onnx_job, case) for case in sorted(cases, key=lambda case: case.scale)]
    for wave in waves(tasks, options.peers):
        workers = []
        for job, case in wave:
            ours, theirs = context.Pipe()
            process = context.Process(target=work, args=(job, case, options, quiet, theirs))
            process.start()
            theirs.close()
            workers.append((case, ours, process))
        for case, pipe in [(case, pipe) for case, pipe, _ in workers if receive(pipe) is not None]:
            pipe.send("measure")
            rows[case].update(receive(pipe) or {})
            yield list(rows.values())
        for _, _, process in workers:
            process.kill()
        for _, _, process in workers:
            process.join()
        print(f"measured {len(wave)} of {len(tasks)} jobs", file=sys.stderr)
    yield list(rows.values())


def receive(pipe: Connection) -> Any:
    """The worker's next message, or None if it has died."""
    try:
        return pipe.recv()
    except EOFError:
        return None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=["suite"])
    parser.add_argument("--output", type=Path, help="save the results as JSON")
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="time ours alone")
    parser.add_argument("--no-torch", dest="torch", action="store_false", help="skip torch.compile")
    parser.add_argument("--no-parity", dest="parity", action="store_false")
    parser.add_argument(
        "--families", nargs="+", default=[], help="also time ours under each ONNXFUSE_FAMILY"
    )
    parser.add_argument(
        "--hosts", action="store_true", help="also time the suite without a graph, or the library"
    )
    parser.add_argument("--chains", action="store_true", help="also time ours without chains")
    parser.add_argument("--tune", action="store_true", help="also time each model once tuned")
    parser.add_argument("--profile", action="store_true", help="save the time by kind of kernel")
    options = parser.parse_args()
    machine = {
        "gpu": torch.cuda.get_device_name(),
        "family": os.environ.get("ONNXFUSE_FAMILY", ""),
        "onnxruntime": ort.__version__,
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
    }
    for rows in measure(parse_cases(options.cases), options):
        if options.output:
            options.output.write_text(json.dumps({**machine, "cases": rows}, indent=1) + "\n")
    print(tables.comparison(rows))
    if options.families:
        print(f"\n{tables.by_family(rows, options.families)}")
    if options.chains:
        print(f"\n{tables.by_chains(rows, options.families)}")
    if options.hosts:
        print(f"\n{tables.by_host(rows)}")
    for row in rows:
        for name, reason in row.get("failures", {}).items():
            print(f"{row['model']} {row['shape']}, {name}: {reason}", file=sys.stderr)
    sys.exit(any("onnxfuse" not in row or "failed" in row.values() for row in rows))


if __name__ == "__main__":
    main()
