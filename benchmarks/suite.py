"""Times onnxfuse beside ONNX Runtime and torch.compile, in one run on one GPU.

    python -m benchmarks.suite [CASE ...] [--output results.json]

A case is NAME:BATCH or FILE.onnx:1x3x640x640, or one of the groups `suite`, `wide` and `others`.
It may end in :tf32; in :script or :dynamo, for a float32 export that onnxfuse converts to fp16; or
in :diffusion, for ONNX Runtime's diffusion optimizer. Needs torch, torchvision and timm, and for
the wide suite transformers, diffusers and monai. Each network is built in a process of its own.
"""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
import torch

import onnxfuse
from benchmarks import contenders, tables
from benchmarks.contenders import Run
from benchmarks.networks import SUITE, Case, parse_cases, unfused_model
from benchmarks.running.plans import Plan, carry_out
from benchmarks.running.workers import Machine
from benchmarks.tables import Row
from benchmarks.timeline import shares, timeline
from benchmarks.turns import medians_ms
from onnxfuse.harness.runner import Runner
from onnxfuse.runtime import native

Results = Iterator[tuple[Case, Row]]


@dataclass(frozen=True)
class Models:
    unfused: onnx.ModelProto
    fused: onnx.ModelProto
    unchained: onnx.ModelProto | None


def optimized(model: onnx.ModelProto, case: Case, block_fusion: bool = True) -> onnx.ModelProto:
    shapes = {model.graph.input[0].name: case.shape}
    precision = "fp16" if case.is_converted else "keep"
    return onnxfuse.optimize(
        model, shapes=shapes, precision=precision, block_fusion=block_fusion
    ).model


def models_of(case: Case, chains: bool) -> Models:
    model = unfused_model(case)
    with contenders.without_chains():
        unchained = optimized(model, case) if chains else None
    return Models(model, optimized(model, case), unchained)


def traced(model: onnx.ModelProto, feeds: dict[str, Any]) -> list[native.Launch]:
    runner = Runner(model, "cuda")
    with native.trace() as launches:
        runner.run(feeds)
    return launches


def under_families(families: Sequence[str]) -> Iterator[tuple[str, AbstractContextManager[Any]]]:
    """The suffix of each family's results, with its environment. The GPU's own comes first."""
    yield "", mock.patch.dict(os.environ)
    for family in families:
        yield f"_{family}", mock.patch.dict(os.environ, ONNXFUSE_FAMILY=family)


def ours(models: Models, feeds: dict[str, Any], suffix: str, chains: bool) -> dict[str, Run]:
    runs = {f"onnxfuse{suffix}": contenders.replayed(models.fused, feeds)}
    if models.unchained and chains:
        runs[f"onnxfuse{suffix}_unchained"] = contenders.replayed(models.unchained, feeds)
    return runs


def timed(case: Case, models: Models, options: argparse.Namespace, machine: Machine) -> Row:
    """A family takes turns of its own, since a card's clock depends on what ran just before."""
    feeds, first = contenders.input_of(models.unfused, case), options.families[:1]
    row = timed_with_peers(case, models, feeds, options, machine)
    for family in first if case in options.brief else options.families:
        with mock.patch.dict(os.environ, ONNXFUSE_FAMILY=family):
            runs = ours(models, feeds, f"_{family}", chains=family in first)
        with machine.alone():
            row |= medians_ms(runs)
        runs.clear()
    return row


def timed_with_peers(
    case: Case, models: Models, feeds: dict[str, Any], options: argparse.Namespace, machine: Machine
) -> Row:
    runs = ours(models, feeds, "", chains=True)
    row: Row = {"failures": {}}
    for name, settings in contenders.ORT_SETTINGS.items() if has_peers(case, options) else ():
        try:
            runs[name] = contenders.bound_session(models.unfused, feeds, settings)
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            row["failures"][name] = str(error)[:300]
    if case not in options.brief:
        apart = optimized(models.unfused, case, block_fusion=False)
        convs = [launch for launch in traced(apart, feeds) if launch.problem]
        row["floor"] = sum(tables.floor_ms(c.flops, c.bytes, case.precision) for c in convs)
        kernels = [launch.kernel for launch in traced(models.fused, feeds)]
        row["general_kernel_launches"] = kernels.count("direct")
        runs["onnxfuse_apart"] = contenders.replayed(apart, feeds)
        if options.hosts and case.model in SUITE:
            runs["onnxfuse_no_graph"] = contenders.bound_session(models.fused, feeds, {})
            runs["onnxfuse_no_library"] = contenders.bound_session(models.fused, feeds, {}, False)
    with machine.alone():
        if options.tune:
            tuned = onnxfuse.tune(models.fused, inputs=feeds).model
            runs["onnxfuse_tuned"] = contenders.replayed(tuned, feeds)
        return row | medians_ms(runs)


def has_peers(case: Case, options: argparse.Namespace) -> bool:
    return options.peers and not case.is_converted and case not in options.brief


def profiled(case: Case, model: onnx.ModelProto, machine: Machine) -> Row:
    run = contenders.replayed(model, contenders.input_of(model, case))
    timeline(run, replays=1)  # The profiler is slow to start.
    with machine.alone():
        return {"shares": shares(timeline(run))}


def checked(kept: dict[Case, Models], suffix: str) -> Results:
    os.nice(6)  # A check takes every core, which the tasks that are further behind need.
    for case, models in kept.items():
        result = onnxfuse.verify(models.unfused, models.fused, device="cuda")
        reason = {} if result.passed else {f"parity{suffix}_reason": result.reason}
        yield case, {**reason, f"parity{suffix}": result.status}


def onnx_task(cases: Sequence[Case], options: argparse.Namespace, machine: Machine) -> Results:
    """One network's cases. What matters most comes first, in case the run is stopped."""
    torch.set_num_threads(2)
    kept = {}
    for case in cases:
        models = models_of(case, options.chains)
        with machine.room(case.scale * (700 if has_peers(case, options) else 200)):
            yield case, timed(case, models, options, machine)
        if case not in options.brief:
            kept[case] = models
    for suffix, environment in under_families(options.families):
        with environment:
            yield from checked(kept, suffix) if options.parity else ()
        # The profiler may leave launches slower, so no timing follows it.
        for case, models in kept.items() if options.profile and not suffix else ():
            yield case, profiled(case, models.fused, machine)


def torch_task(case: Case, machine: Machine) -> Results:
    torch.set_num_threads(2)
    with machine.room(case.scale * 150):
        run = contenders.compiled(case, machine.alone())
        with machine.alone():
            times = medians_ms({"torch_compile": run})
        yield case, times


def report(options: argparse.Namespace, rows: list[Row]) -> bool:
    whole = [row for row in rows if "floor" in row]
    for table in (
        whole and tables.comparison(whole),
        whole and options.families and tables.by_family(whole, options.families),
        options.chains and tables.by_chains(rows, options.families[:1]),
        options.hosts and tables.by_host(rows),
        options.profile and tables.by_kind(rows),
    ):
        if table:
            print(f"{table}\n")
    for row in rows:
        reasons = {key: reason for key, reason in row.items() if key.endswith("_reason")}
        for name, reason in (row.get("failures", {}) | reasons).items():
            print(f"{row['model']} {row['shape']}, {name}: {reason}", file=sys.stderr)
    checks = {f"parity{suffix}" for suffix, _ in under_families(options.families)}
    is_checked = not options.parity or all(checks <= row.keys() for row in whole)
    return is_checked and all("onnxfuse" in row and "failed" not in row.values() for row in rows)


def plan(arguments: Sequence[str] | None = None) -> Plan:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*")
    parser.add_argument(
        "--brief",
        nargs="+",
        default=[],
        metavar="CASE",
        help="further cases, with no peers, checks or family but the first",
    )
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
    parser.add_argument(
        "--chains",
        action="store_true",
        help="also time ours without chains, and so under the first family",
    )
    parser.add_argument("--tune", action="store_true", help="also time each model once tuned")
    parser.add_argument("--profile", action="store_true", help="save the time by kind of kernel")
    options = parser.parse_args(arguments)
    full = parse_cases(options.cases or ([] if options.brief else ["suite"]))
    options.brief = [case for case in parse_cases(options.brief) if case not in full]
    rows = {case: {**asdict(case), "model": case.name} for case in (*full, *options.brief)}
    tasks = [
        partial(torch_task, case)
        for case in full
        if options.peers
        and options.torch
        and (case.model in SUITE or case.is_wide)
        and not case.source
    ]
    for model in dict.fromkeys(case.model for case in rows):
        tasks.append(partial(onnx_task, [case for case in rows if case.model == model], options))
    return Plan(tasks, rows, options.output, partial(report, options))


if __name__ == "__main__":
    sys.exit(not carry_out([plan()]))
