"""Errors that a user can act on. Any other exception is a bug in onnxfuse."""


class OnnxfuseError(Exception):
    """Base of every error that onnxfuse raises on purpose."""


class InputError(OnnxfuseError):
    """A file, model or option cannot be used. The message says which, and what to do."""
