"""Short runs of the benchmark's scenarios, in simulated time."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))

from balancing.baselines import BASELINES
from balancing.results import latency_s, shed_s, throughput
from balancing.scenarios import SCENARIOS
from balancing.simulator import OURS, simulate

SHORT = {
    s.name: replace(s, warm_s=s.warm_s if s.clients > 8 else 1.0, measured_s=6.0, slow_s=(2.0, 5.0))
    for s in SCENARIOS
    if not s.churn_per_s
}


@pytest.mark.parametrize("name", SHORT)
def test_saturation_delivers_the_summed_capacity(name):
    assert throughput(SHORT[name], simulate(SHORT[name], OURS, saturated=True)) >= 0.97


@pytest.mark.parametrize("name", ["1:2:4", "slows tenfold, recovers", "distant", "200 clients"])
def test_no_baseline_has_a_much_better_tail(name):
    def p99_s(policy):
        return latency_s(SHORT[name], simulate(SHORT[name], policy, saturated=False), 0.99)

    assert p99_s(OURS) <= 1.1 * min(map(p99_s, BASELINES))


def test_a_replica_that_slows_tenfold_loses_its_share_in_two_seconds():
    scenario = SHORT["slows tenfold, recovers"]
    assert shed_s(scenario, simulate(scenario, OURS, saturated=True)) <= 2


def test_a_large_pool_with_churn_stays_busy():
    large = SCENARIOS[-1]
    scenario = replace(large, machines=large.machines[:200], callers=800, churn_per_s=0.4)
    assert throughput(scenario, simulate(scenario, OURS, saturated=True)) >= 0.97
