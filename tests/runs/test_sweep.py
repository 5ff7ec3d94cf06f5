import math

import numpy as np

from uvit.runs.sweep import is_at_edge, select, sweep, validation_score

START = (2e-3, 4e-3, 8e-3)


def test_a_sweep_walks_to_any_single_peak_and_no_further():
    for peak in np.random.default_rng(0).uniform(-15, 1, 50):
        scores = sweep(START, lambda rate, peak=peak: -abs(math.log2(rate) - peak))
        best, rates = select(scores), sorted(scores)
        assert abs(math.log2(best) - peak) <= 0.5
        assert rates == [rates[0] * 2**power for power in range(len(rates))]
        assert len(rates) == 3 or best in (rates[1], rates[-2])


def test_nothing_is_chosen_while_a_run_is_missing():
    scores = sweep(START, {2e-3: 1, 4e-3: 2, 8e-3: 3}.get)
    assert scores[1.6e-2] is None and select(scores) is None


def test_a_tie_on_an_edge_is_followed_until_the_score_falls():
    scores = sweep(START, {2e-3: 30, 4e-3: 32, 8e-3: 32, 1.6e-2: 35, 3.2e-2: 20}.get)
    assert select(scores) == 1.6e-2 and not is_at_edge(scores)
    assert is_at_edge(sweep(START, {2e-3: 30, 4e-3: 32, 8e-3: 32}.get, extend=False))


def test_a_flat_sweep_ends_and_says_that_it_found_no_peak():
    scores = sweep(START, lambda rate: 10)
    assert sorted(scores) == [1e-3, *START, 1.6e-2] and select(scores) == 4e-3 and is_at_edge(scores)


def test_a_perfect_score_divergence_and_a_fixed_grid():
    assert list(sweep(START, lambda rate: 100)) == list(sweep(START, lambda rate: rate, extend=False)) == list(START)
    assert select(sweep(START, lambda rate: validation_score({} if rate > 6e-4 else {"top1": rate}))) == 5e-4
    assert validation_score({"loss": 1, "top1": 0}, text=True) > validation_score({"loss": 2, "top1": 9}, text=True)
