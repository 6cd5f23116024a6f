import numba
import numpy as np
import pytest

from shmreplay.kernels.simd import power


@numba.njit
def powers(bases, exponent, results):
    for index in range(len(bases)):
        results[index] = power(bases[index], exponent)


@pytest.mark.parametrize("exponent", [0, 0.4, 0.6, 1, 3])
def test_powers_are_right_to_ten_digits_over_the_range_of_two_float32s(exponent):
    bases = np.append(2 ** np.random.default_rng(0).uniform(-280, 280, 10_000), [1, 0.5**0.5, 2])
    results = np.empty_like(bases)

    powers(bases, float(exponent), results)

    np.testing.assert_allclose(results, bases**exponent, rtol=1e-10)


def test_what_a_float32_cannot_hold_stays_beyond_its_range():
    results = np.empty(3)

    powers(np.array([1e-30, 1, 1e30]), 1e6, results)

    assert 0 < results[0] < 1e-300 and results[1] == 1 and 1e300 < results[2] < np.inf
