import json
from pathlib import Path

from fxkiln.tools import cli

EXAMPLE = Path(__file__).parents[2] / "examples" / "mlp_block.txt"


def test_a_profile_has_each_kernel_with_its_source_ops(capsys):
    assert cli.main(["bench", str(EXAMPLE), "--profile", "--seconds=0.01", "--json"]) == 0
    kernels = json.loads(capsys.readouterr().out)["kernels"]
    products = [kernel["dispatch"] for kernel in kernels if kernel["dispatch"]["flops"]]
    assert products and all("aten.mm" in [op["op"] for op in product["ops"]] for product in products)
    assert all({"seconds", "share_of_peak"} <= kernel.keys() for kernel in kernels)

    assert cli.main(["bench", str(EXAMPLE), "--profile", "--seconds=0.01"]) == 0
    assert "GFLOP/s" in capsys.readouterr().out
