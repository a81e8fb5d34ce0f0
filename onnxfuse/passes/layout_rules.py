"""The released name of `onnxfuse.passes.layout.rules`."""

import sys

from onnxfuse.passes.layout import rules

sys.modules[__name__] = rules
