"""Random programs against eager, many to a module, with unreadable memory round their inputs."""

import pytest
from awkward_programs import Program
from fenced import fenced
from kernel_cases import SEEDS

import fxkiln
from fxkiln._diagnose.compare import compare

PROGRAMS_PER_MODULE = 20
BATCHES = [SEEDS[start : start + PROGRAMS_PER_MODULE] for start in range(0, len(SEEDS), PROGRAMS_PER_MODULE)]


def problems_of(program, function, signature):
    (least,) = [symbol.minimum for symbol in signature.symbols] or [0]
    for position, call in enumerate(program.calls):
        if least > 1 and position != 1:
            continue
        try:
            got = function(*(fenced(x, at_end=position != 2) for x in call))
        except fxkiln.CallError as error:
            # PyTorch's trace may set aside the very smallest sizes.
            if position != 2:
                yield f"call {position}: {error}"
            continue
        for n, each in enumerate(zip(got, program(*call), program.tolerances, strict=True)):
            if not (comparison := compare(f"call {position}, result {n}", *each)).ok:
                yield str(comparison)


def check(seeds, target, longest):
    programs, graphs, failures = {}, {}, []
    for seed in seeds:
        program = Program(seed, longest)
        for n, (example, sizes) in enumerate(program.entries):
            name = f"seed{seed}_{n}"
            try:
                graphs[name], programs[name] = fxkiln.capture(program, example, dynamic_shapes=sizes), program
            except fxkiln.Error as error:
                failures.append(f"{name}\n{error}\n{program}")
    module = fxkiln.compile(graphs, target=target, threads=2 if target == "cpu" else None)
    for name, program in programs.items():
        print(name, flush=True)
        if problems := list(problems_of(program, module[name], graphs[name].signature)):
            failures.append("\n".join([name, *problems, str(program)]))
    assert not failures, "\n\n".join(failures)


@pytest.mark.parametrize("seeds", BATCHES, ids=lambda seeds: seeds[0])
def test_awkward_programs_on_the_cpu(seeds):
    check(seeds, "cpu", 5000)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", BATCHES, ids=lambda seeds: seeds[0])
def test_awkward_programs_on_gpus(seeds, each_gpu, declared_bounds):
    check(seeds, each_gpu, 500)
