"""Sums the file that CUDA_DOUBLE_PROFILE names, by launch and opcode: summarise_profile.py FILE"""

import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Totals:
    runs: int = 0
    # In wavefronts for shared memory, and in sectors for global.
    cost: int = 0
    least_cost: int = 0


def launches(path: Path) -> list[tuple[str, dict[str, Totals]]]:
    found: list[tuple[str, dict[str, Totals]]] = []
    for line in path.read_text().splitlines():
        if line.startswith("kernel"):
            found.append((line, defaultdict(Totals)))
            continue
        runs, cost, least_cost, *words = line.split()
        totals = found[-1][1][next(word for word in words if not word.startswith("@"))]
        totals.runs += int(runs)
        totals.cost += int(cost)
        totals.least_cost += int(least_cost)
    return found


if __name__ == "__main__":
    for launch, by_opcode in launches(Path(sys.argv[1])):
        print(launch)
        for opcode, totals in sorted(by_opcode.items(), key=lambda item: -item[1].runs):
            cost = f"  cost {totals.cost}, at least {totals.least_cost}" if totals.cost else ""
            print(f"{totals.runs:12} {opcode}{cost}")
