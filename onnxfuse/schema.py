"""The released name of `onnxfuse.ops.schema`."""

import sys

from onnxfuse.ops import schema

sys.modules[__name__] = schema
