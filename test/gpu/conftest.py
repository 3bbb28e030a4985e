"""Fixtures for GPU tests: Khronos's validation layer, and checks of a graph on a device."""

import json
import os
import sys
from pathlib import Path

import pytest

from fxkiln._diagnose.against_eager import EagerCheck
from fxkiln._graph.ranges import samples
from fxkiln._runtime.sampling import example_symbols, random_inputs


@pytest.fixture(scope="session")
def validation(tmp_path_factory, vulkan):
    """An environment in which the layer checks calls and synchronisation, and the loader says so."""
    prefix = Path(sys.prefix, "vulkan")
    manifest = prefix / "share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json"
    if not manifest.is_file():
        pytest.skip("the validation layer is not installed; scripts/test installs it")
    # The manifest names its library without a path, which only the loader beside it would find.
    described, folder = json.loads(manifest.read_text()), tmp_path_factory.mktemp("layer")
    described["layer"]["library_path"] = str(prefix / "lib" / described["layer"]["library_path"])
    (folder / manifest.name).write_text(json.dumps(described))
    return os.environ | {
        # The layer needs a newer C++ library than the system's, which NumPy would load first.
        "LD_PRELOAD": str(prefix / "lib/libstdc++.so.6"),
        "VK_LAYER_PATH": str(folder),
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "true",
        "VK_KHRONOS_VALIDATION_REPORT_FLAGS": "error,warn",
        "VK_LOADER_DEBUG": "layer",
    }


@pytest.fixture(scope="session")
def run_case():
    """Compiles a kernel case, and compares three calls with eager. Returns the kinds of its kernels."""

    def run(case, target, tolerance=None, **options):
        graph = case.capture()
        module = graph.lower(target, **options).compile().load()
        check = EagerCheck(graph, module, tolerance=tolerance)
        for seed, scale in enumerate((1, 3, 0)):
            symbols = {name: size * scale + 2 for name, size in example_symbols(graph.signature).items()}
            for comparison in check(
                random_inputs(graph.signature, samples(graph), symbols=symbols, seed=seed)
            ):
                assert comparison.ok, str(comparison)
        return [dispatch.kind for dispatch in module.report.dispatches if not dispatch.at_load]

    return run
