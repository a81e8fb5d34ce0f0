"""The `onnxfuse` command."""

from onnxfuse.cli.commands import main

__all__ = ["main"]
