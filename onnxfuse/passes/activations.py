"""The released name of `onnxfuse.analysis.activations`."""

import sys

from onnxfuse.analysis import activations

sys.modules[__name__] = activations
