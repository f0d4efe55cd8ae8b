"""Fetches what a `sync` pool holds: weights, moments or a gradient."""

from typing import Any

from balancer.calls.measure import Work
from experts.client.call.retry import Timeouts
from experts.client.call.runner import Attempt, run, until_served
from experts.client.pool.pool import Booking, Pool
from experts.wire import orders
from experts.wire.frames import Frame, Op


def fetch(pool: Pool, timeouts: Timeouts, **wanted: Any) -> dict[str, Any]:
    """A current replica's `weights` (or just some `keys`), `moments` or `gradient`."""

    def attempt_on(booking: Booking) -> Attempt[dict[str, Any]]:
        ask = {"floor": pool.membership.floor, "weights": False, "moments": False, **wanted}
        header, tensors = orders.write_request([booking.replicas[0].part], {}, [ask])
        return Attempt(booking, Op.STATE, header, tensors, timeouts.forward_s, read)

    def read(booking: Booking, reply: Frame) -> dict[str, Any]:
        booking.report = None  # its time is no call's
        return orders.read_reply(reply, 1)[0]

    return run(until_served(pool, timeouts, Work(0), attempt_on))
