import pytest

from balancer.trial import Trial


def total_s(trial, steps, second_s):
    """The first way takes 1 s."""
    total = 0.0
    for _ in range(steps):
        seconds = second_s if (second := trial.choose(8)) else 1.0
        trial.observe(8, second, seconds)
        total += seconds
    return total


@pytest.mark.parametrize("second_s", [0.5, 1.0, 1.3, 2.0])
def test_the_faster_way_is_taken_and_trials_lose_about_a_hundredth(second_s):
    assert total_s(Trial(), 1000, second_s) < 1.015 * 1000 * min(1.0, second_s)


@pytest.mark.parametrize(("before_s", "after_s"), [(0.5, 2.0), (2.0, 0.5), (1000.0, 0.5)])
def test_a_change_or_a_stall_is_got_over(before_s, after_s):
    trial = Trial()
    total_s(trial, 10, before_s)
    total_s(trial, 250, after_s)
    assert total_s(trial, 500, after_s) < 1.015 * 500 * min(1.0, after_s)


def test_steps_of_other_sizes_are_not_compared():
    trial = Trial()
    for size in [4, 4, 5, 5, 6, 6, 6, 7]:
        assert not trial.choose(size)
        trial.observe(size, False, 1.0)
