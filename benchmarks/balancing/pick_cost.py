"""Times the policy alone."""

import statistics
import time
from collections import deque
from random import Random

from balancer.calls.choose import Balancer, Ticket
from balancer.calls.measure import Offer, Outcome, Report, Work


def pick_cost_us(replicas: int, crowded: bool) -> tuple[float, float, float]:
    """A pick's median and mean, and a finish's median, with as many calls in flight as replicas."""
    balancer, work = Balancer(Random(0)), Work(8, 4096)
    rates = {str(at): 1000.0 * 2 ** (at % 3) for at in range(replicas)}
    balancer.update({key: Offer(rate, load=0.8) for key, rate in rates.items()}, 0.0)
    step_s = work.rows / sum(rates.values())
    tickets: deque[Ticket] = deque()
    picks, finishes = [], []
    for count in range(20_000):
        now = count * step_s
        start = time.perf_counter()
        ticket = balancer.pick(work, now)
        picks.append(time.perf_counter() - start)
        assert ticket
        tickets.append(ticket)
        if len(tickets) > replicas:
            ticket = tickets.popleft()
            compute_s = work.rows / rates[ticket.replica_id]
            report = Report(max(0.0, now - ticket.booked_at - compute_s), compute_s, 0.1 * crowded)
            start = time.perf_counter()
            balancer.finish(ticket, Outcome.DONE, now, report)
            finishes.append(time.perf_counter() - start)
    picks = picks[2000:]
    return statistics.median(picks) * 1e6, statistics.mean(picks) * 1e6, statistics.median(finishes) * 1e6
