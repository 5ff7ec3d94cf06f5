import math

import numpy as np
import pytest

from uvit.runs.sweep import Axis, Search, learning_rates, validation_score

START = (2e-3, 4e-3, 8e-3)
DECAY = Axis("weight_decay", (0.001, 0.03, 0.1, 0.3), factor=3, lowest=0.001)


def sweep(score, extend=True, length=None):
    return Search([learning_rates(START, extend)], lambda trial: score(trial["lr"]), length)


def rates_of(search):
    return sorted(trial["lr"] for trial in search.trials)


def test_a_sweep_walks_to_any_single_peak_and_no_further():
    for peak in np.random.default_rng(0).uniform(-15, 1, 50):
        search = sweep(lambda rate, peak=peak: -abs(math.log2(rate) - peak))
        best, rates = search.best["lr"], rates_of(search)
        assert abs(math.log2(best) - peak) <= 0.5
        assert rates == [rates[0] * 2**power for power in range(len(rates))]
        assert len(rates) == 3 or best in (rates[1], rates[-2])


def test_nothing_is_chosen_while_a_run_is_missing():
    search = sweep({2e-3: 1, 4e-3: 2, 8e-3: 3}.get)
    assert search.trials[-1] == {"lr": 1.6e-2} and search.best is None


def test_a_tie_on_an_edge_is_followed_until_the_score_falls():
    search = sweep({2e-3: 30, 4e-3: 32, 8e-3: 32, 1.6e-2: 35, 3.2e-2: 20}.get)
    assert search.best == {"lr": 1.6e-2} and not search.is_at_edge
    assert sweep({2e-3: 30, 4e-3: 32, 8e-3: 32}.get, extend=False).is_at_edge


def test_a_flat_sweep_ends_and_says_that_it_found_no_peak():
    search = sweep(lambda rate: 10)
    assert rates_of(search) == [1e-3, *START, 1.6e-2] and search.best == {"lr": 4e-3} and search.is_at_edge


def test_a_perfect_score_divergence_and_a_fixed_grid():
    assert rates_of(sweep(lambda rate: 100)) == rates_of(sweep(lambda rate: rate, extend=False)) == list(START)
    assert sweep(lambda rate: validation_score({} if rate > 6e-4 else {"top1": rate})).best == {"lr": 5e-4}
    assert validation_score({"loss": 1, "top1": 0}, text=True) > validation_score({"loss": 2, "top1": 9}, text=True)


def bowl(rate, decay):
    return lambda trial: -(math.log2(trial["lr"] / rate) ** 2) - math.log(trial["weight_decay"] / decay, 3) ** 2


@pytest.mark.parametrize("rate", [5e-4, 2e-3, 4e-3, 1.6e-2])
@pytest.mark.parametrize("decay", [0.001, 0.03, 0.3])
def test_two_settings_get_the_same_number_of_trials_wherever_their_peak_lies(rate, decay):
    search = Search([learning_rates(START), DECAY], bowl(rate, decay), length=10)
    assert search.best == {"lr": rate, "weight_decay": decay} and not search.is_at_edge
    assert len({tuple(trial.values()) for trial in search.trials}) == len(search.trials) == 10


def test_a_search_that_is_cut_short_still_tries_every_setting_and_says_so():
    search = Search([learning_rates(START), DECAY], bowl(1.0, 0.1), length=8)
    assert len(search.trials) == 8 and search.best == {"lr": 3.2e-2, "weight_decay": 0.1} and search.is_at_edge


def test_spare_trials_find_a_rate_that_moved_with_the_decay():
    def score(trial):
        decayed = trial["weight_decay"] == 0.1
        return 5 * decayed - abs(math.log2(trial["lr"] / (2e-3 if decayed else 4e-3)))

    assert Search([learning_rates(START), DECAY], score, length=10).best == {"lr": 2e-3, "weight_decay": 0.1}


def test_a_search_that_waits_for_its_records_makes_the_same_trials():
    axes, score, known = [learning_rates(START), DECAY], bowl(1.6e-2, 0.3), {}
    while not (search := Search(axes, lambda trial: known.get(str(trial)), length=10)).best:
        waiting = next(trial for trial in reversed(search.trials) if str(trial) not in known)
        known[str(waiting)] = score(waiting)
    assert search.trials == Search(axes, score, length=10).trials and len(known) == 10
