"""A request's bookings on the neighbouring blocks of one server."""

from collections.abc import Sequence

from balancer.calls.measure import Report
from experts.client.convoy import Convoy
from experts.client.lease import Lease, Replica, outcome_of
from experts.wire.frames import Frame


class Booking(Convoy):
    """`leases` are for the first of `replicas`, or for all of them."""

    def __init__(self, leases: Sequence[Lease], replicas: Sequence[Replica]) -> None:
        super().__init__(leases)
        self._replicas = replicas

    def note(self, reply: Frame) -> Frame:
        """Blocks run in turn and not as a batch: each is told of its own time, and of the rest as a wait."""
        Lease.note(self, reply)
        if report := self.report:
            rows = self.leases[0].rows
            costs = [one.record.fixed_s + rows / (one.record.capacity or 1) for one in self._replicas]
            scale = report.compute_s / (sum(costs) or 1)
            for lease, cost in zip(self.leases, costs, strict=False):
                waited_s = report.queue_s + report.compute_s - cost * scale
                lease.report = Report(waited_s, cost * scale, report.backlog_s)
        return reply

    def end(self, error: BaseException | None) -> None:
        super().end(error)
        first = self.leases[0]
        for replica in self._replicas[len(self.leases) :]:
            replica.tally.count(outcome_of(error), first.work, first.rows)
