"""The released name of `onnxfuse.ops.functions`."""

import sys

from onnxfuse.ops import functions

sys.modules[__name__] = functions
