"""Counts what fxkiln's CUDA kernels and Triton's do for the same work, on the test double for the driver.

Needs `pip install --no-deps triton`, and no GPU. The counts are not times. It fails if one of ours is more
than 1.1 times the least of Triton's, or if a causal mask leaves more than 0.65 of our instructions.
"""

import argparse
import re
import sys
from dataclasses import astuple, replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))

from triton_cases import attention, products
from triton_cases.harness import Counts, compare

CASES = products.CASES | attention.CASES
MOST, MOST_IF_CAUSAL = 1.1, 0.65


def _row(name: str, counts: Counts, style: str) -> str:
    return f"  {name:24}" + "".join(f"{count:>16{style}}" for count in astuple(counts))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", action="append", choices=["cuda:sm_80", "cuda:sm_90a"])
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run, by name")
    parser.add_argument("--whole", action="store_true", help="run every block, and compare with eager")
    options, fails, instructions = parser.parse_args(), False, {}
    print(f"{'':26}{'instructions':>16}{'wavefronts':>16}{'sectors':>16}")
    for name in filter(re.compile(options.only).search, CASES):
        case = replace(CASES[name], blocks=None) if options.whole else CASES[name]
        for target in options.target or ["cuda:sm_80", "cuda:sm_90a"]:
            found = compare(case, target)
            print(f"{name} on {target}" + f", scaled from {case.blocks} blocks" * bool(case.blocks))
            print(_row("fxkiln", found.ours, ",.0f"))
            for peer, counts in found.peers.items():
                print(_row(f"Triton, {peer}", counts, ",.0f"))
            print(_row("ratio to the least", found.ratios, ".3f"), flush=True)
            fails |= max(astuple(found.ratios)) > MOST
            instructions[name, target] = found.ours.instructions
            if name.endswith("_causal") and (
                full := instructions.get((name.removesuffix("_causal"), target))
            ):
                print(f"  {'ratio to no mask':24}{found.ours.instructions / full:>16.3f}")
                fails |= found.ours.instructions / full > MOST_IF_CAUSAL
    return int(fails)


if __name__ == "__main__":
    sys.exit(main())
