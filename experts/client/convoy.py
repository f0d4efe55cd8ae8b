"""Several experts' bookings on one server, which travel as one request."""

from collections.abc import Sequence

from balancer.calls.measure import Work
from experts.client.lease import Lease
from experts.wire.frames import Frame


class Convoy(Lease):
    def __init__(self, leases: Sequence[Lease]) -> None:
        super().__init__(None, leases[0].replica, None, Work(0))
        self.leases, self.compression = leases, leases[0].compression

    def note(self, reply: Frame) -> Frame:
        """Each expert is told of the share of the time that its record predicts."""
        super().note(reply)
        if report := self.report:
            records = [lease.replica.record for lease in self.leases]
            costs = [
                r.fixed_s + lease.rows / (r.capacity or 1)
                for r, lease in zip(records, self.leases, strict=True)
            ]
            total = sum(costs)
            for lease, cost in zip(self.leases, costs, strict=True):
                lease.report = report._replace(share=cost / total)
        return reply

    def end(self, error: BaseException | None) -> None:
        for lease in self.leases:
            lease.end(error)

    def members(self) -> Sequence[Lease]:
        return self.leases

    def forgive(self) -> None:
        for lease in self.leases:
            lease.forgive()

    def expect_backward(self) -> None:
        for lease in self.leases:
            lease.expect_backward()
