"""A model must not have to fit the small window of a card without resizable BAR."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fxkiln


@pytest.fixture
def card_without_bar(vulkan, tmp_path):
    """The environment in which that card is the only Vulkan device."""
    lavapipe = Path(sys.prefix, "vulkan/lib/libvulkan_lvp.so")
    if not shutil.which("cc") or not lavapipe.is_file():
        pytest.skip("this needs a C compiler, and the lavapipe that scripts/test installs")
    source, library = Path(__file__).with_name("Inputs") / "card_without_bar.c", tmp_path / "card.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    manifest = {"file_format_version": "1.0.0", "ICD": {"library_path": str(library), "api_version": "1.4.0"}}
    (tmp_path / "card.json").write_text(json.dumps(manifest))
    return {"VK_DRIVER_FILES": str(tmp_path / "card.json"), "REAL_DRIVER": str(lavapipe)}


def test_a_model_larger_than_the_window_runs(card_without_bar, vulkan, run_python, tmp_path):
    rows = 1 << 17
    table = torch.nn.Embedding.from_pretrained(torch.arange(rows).float()[:, None].repeat(1, 256))
    fxkiln.capture(table, (torch.tensor([0, 1]),)).lower(vulkan).compile().save(tmp_path / "m.vmfb")
    code = """
        import sys, numpy as np, fxkiln
        module = fxkiln.load(sys.argv[1])
        print(module(module.to_device(np.array([5, -1 + (1 << 17)]))).numpy()[:, -1].tolist())
        """
    assert run_python(code, tmp_path / "m.vmfb", env=card_without_bar) == f"{[5.0, rows - 1.0]}\n"
