"""The GPU generators against eager, on random sizes, strides, dtypes and epilogues."""

import pytest
from kernel_cases import GENERATORS, SEEDS, cases_of


@pytest.mark.parametrize("generator", GENERATORS)
def test_random_programs_on_cuda(check_cases, cuda, declared_bounds, generator):
    check_cases(cases_of([generator], SEEDS), cuda)


@pytest.mark.parametrize(("arch", "seed"), [("sm_75", 20), ("sm_120", 22)])
def test_random_programs_on_other_cuda_devices(check_cases, cuda_as, declared_bounds, arch, seed):
    check_cases(cases_of(GENERATORS, [seed, seed + 1]), cuda_as(arch))


@pytest.mark.slow
@pytest.mark.parametrize("generator", GENERATORS)
def test_random_programs_on_vulkan(check_cases, vulkan, generator):
    check_cases(cases_of([generator], SEEDS), vulkan)
