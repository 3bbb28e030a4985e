"""The definition of "matches eager"."""

import numpy as np
import pytest

from fxkiln._diagnose.compare import Update, compare, compare_updates

NAN, INF = np.nan, np.inf


def f32(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("got", "want", "problem"),
    [
        (f32(100.05, 0.09), f32(100, 0), ""),
        (f32(100, 0.2), f32(100, 0), "error 0.002 exceeds 0.001: 1 of 2 elements differ; at [1] got 0.2"),
        (f32(NAN, INF, -INF, 1), f32(NAN, INF, -INF, 1), ""),
        (f32(INF, 1.1), f32(INF, 1), "exceeds"),
        (f32(NAN, 1), f32(1, 1), "at [0] got nan"),
        (f32(1, 1), f32(1, NAN), "at [1] got 1.0, expected nan"),
        (f32(INF), f32(-INF), "got inf, expected -inf"),
        (f32(1e-30), f32(0), "differ"),
        (f32(), f32(), ""),
        (f32(1), f32(1, 1), "got f32[1], expected f32[2]"),
        (np.ones(1), f32(1), "got f64[1], expected f32[1]"),
        (np.array([10**9]), np.array([10**9 + 1]), "1 of 1 elements differ"),
        (np.array(True), np.array(False), "got True, expected False"),
        (3, 4, "got 3, expected 4"),
    ],
)
def test_results(got, want, problem):
    comparison = compare("y", got, want, 1e-3)
    assert comparison.ok == (not problem)
    assert problem in comparison.problem


def test_a_half_result_is_compared_with_a_wider_reference():
    assert compare("y", np.array([1, INF], np.float16), f32(1.001, 1e6), 2e-2, "f16").ok
    assert not compare("y", f32(1), f32(1), 2e-2, "f16").ok


def test_a_step_that_does_nothing_fails_although_its_parameters_are_close():
    old, new = f32(1, 2), f32(1.0001, 2.0001)
    assert compare("w", old, new, 1e-3).ok
    assert not compare_updates({"w": Update(old, old, new)}, 1e-3)[0].ok
    assert compare_updates({"w": Update(old, np.nextafter(new, f32(9)), new)}, 1e-3)[0].ok


@pytest.mark.parametrize(("noise", "ok"), [(5e-7, True), (5e-6, False)])
def test_a_zero_gradient_is_judged_by_the_largest_update_of_the_model(noise, ok):
    updates = {"bias": Update(f32(0), f32(noise), f32(1e-12)), "w": Update(f32(0), f32(1), f32(1))}
    assert [each.ok for each in compare_updates(updates, 1e-3)] == [ok, True]


def test_integer_updates_are_exact():
    assert not compare_updates({"n": Update(np.array(0), np.array(10**6), np.array(10**6 + 1))}, 1e-3)[0].ok
