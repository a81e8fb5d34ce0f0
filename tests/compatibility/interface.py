"""Describes what programs and scripts may rely on: names, signatures, results and flags.

`interface.json` is this script's output with release 0.1.0 first on the import path:

    PYTHONPATH=RELEASE python tests/compatibility/interface.py > tests/compatibility/interface.json
"""

import dataclasses
import inspect
import json
import typing

import typer.main

import onnxfuse
from onnxfuse.cli.commands import app
from onnxfuse.runtime import native


def describe():
    """`signatures` maps each callable to its parameters; `names` has everything that must exist."""
    members = {name: getattr(onnxfuse, name) for name in onnxfuse.__all__}
    for name, value in _public(native):
        if name.isupper() or getattr(value, "__module__", None) == native.__name__:
            members[f"runtime.native.{name}"] = value
    names, signatures = set(_command_line()), {}
    pending = [(path, value, ()) for path, value in members.items()]
    while pending:
        path, value, parents = pending.pop()
        names.add(path)
        if inspect.isclass(value) and _is_ours(value) and value not in parents:
            if path in members and not issubclass(value, Exception):
                signatures[path] = _parameters(value)
            for name, member in _attributes(value):
                pending.append((f"{path}.{name}", member, (*parents, value)))
        elif inspect.isfunction(value):
            signatures[path] = _parameters(value)
            pending += ((f"{path}()", result, parents) for result in _results(value))
    return {"names": sorted(names), "signatures": dict(sorted(signatures.items()))}


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("onnxfuse")


def _public(holder):
    return [(name, value) for name, value in vars(holder).items() if not name.startswith("_")]


def _classes(annotation):
    """Our classes in a type such as `tuple[Choice, ...] | None`."""
    own = [annotation] if inspect.isclass(annotation) and _is_ours(annotation) else []
    return own + [found for part in typing.get_args(annotation) for found in _classes(part)]


def _results(function):
    return _classes(typing.get_type_hints(function).get("return"))


def _attributes(cls):
    """Each name, with its function or the classes that its value may have."""
    hints = typing.get_type_hints(cls) if dataclasses.is_dataclass(cls) else {}
    for name, hint in hints.items():
        yield from ((name, found) for found in _classes(hint) or [None])
    for base in filter(_is_ours, cls.__mro__):
        for name, value in _public(base):
            results = _results(value.fget) if isinstance(value, property) else []
            yield from ((name, found) for found in results or [value])


def _parameters(function):
    """As `name`, `name=default`, `*` and `**name`, in order."""
    signature = inspect.signature(function)
    entries = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in entries:
            entries.append("*")
        if callable(parameter.default) and parameter.default is not parameter.empty:
            entries.append(f"{parameter.name}=<function>")
        else:
            entries.append(str(parameter.replace(annotation=parameter.empty)))
    return entries


def _command_line():
    program = typer.main.get_command(app)
    for name, command in {"": program, **program.commands}.items():
        prefix = f"$ onnxfuse {name}".strip()
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        # An argument that has become optional may still be given.
        counts = range(sum(argument.required for argument in arguments), len(arguments) + 1)
        yield from (f"{prefix}: {count} required arguments" for count in counts)
        for option in (p for p in command.params if p not in arguments):
            value = "" if option.is_flag else " VALUE"
            kind = "required" if option.required else "optional"
            yield from (f"{prefix} {flag}{value}: {kind}" for flag in option.opts)


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1))
