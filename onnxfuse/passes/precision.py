"""The released name of `onnxfuse.passes.target.precision`."""

import sys

from onnxfuse.passes.target import precision

sys.modules[__name__] = precision
