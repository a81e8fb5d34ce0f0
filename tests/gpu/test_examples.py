"""The documentation's examples that need a GPU. Each stands alone."""

import pytest

from tests.support.pages import USER_PAGES, examples, run_examples

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:running without a CUDA graph")]


@pytest.mark.parametrize("block", [b for page in USER_PAGES for b in examples(page, gpu=True)])
def test_the_example_runs(block, tmp_path, monkeypatch):
    if "import torch" in block.text:
        pytest.importorskip("torch")
    run_examples([block], tmp_path, monkeypatch)
