"""What one client knows of each server: its queue, and the link to it."""

import math
from weakref import WeakValueDictionary

_BULK_BYTES = 65536  # half a millisecond at 1 Gbit/s: smaller requests time the latency, larger the bandwidth
_RISE, _FALL = 0.1, 0.5  # weights of a link sample: noise only adds time, so good news counts for more


class Device:
    """Shared by all the pools of one client that have a replica on this server."""

    def __init__(self) -> None:
        self.calls = 0  # ours, in flight
        self.in_flight_s = 0.0  # their predicted time on the device
        self.due_at = -math.inf  # when the last of their replies should be here
        self.newest_due_at = -math.inf  # the same for the newest alone, had it met no queue
        self.owed_s = 0.0  # backward that will probably come
        self.others_s = 0.0  # other clients' backlog, as last reported
        self.heard_at = -math.inf
        self.latency_s = 0.0  # there and back
        self.byte_s = 0.0  # per byte of request, its reply included
        self.lot = 0.0  # drawn once it is in a pool too large to quote whole
        self._link_samples = 0
        self._faded_at = -math.inf

    def wait_s(self, now: float) -> float:
        """What a request sent now would spend on latency, and behind our own requests."""
        wait_s = self.due_at - now
        if wait_s < 0 and self.calls:  # a reply is late: expect it to be as late again
            return self.latency_s - wait_s
        return wait_s if wait_s > self.latency_s else self.latency_s

    def release(self, cost_s: float, now: float) -> None:
        """One of our requests has ended, so the prediction starts afresh from those that are left."""
        self.calls -= 1
        if self.calls:
            self.in_flight_s -= cost_s
            self.due_at = max(now + self.in_flight_s, self.newest_due_at)
        else:
            self.in_flight_s, self.due_at = 0.0, now

    def fade(self, kept: float, since: float, now: float) -> None:
        """Forgets some of a slow link, unless another pool has used it or has done so since `since`."""
        if max(self.heard_at, self._faded_at) <= since:
            self.latency_s, self.byte_s, self._faded_at = self.latency_s * kept, self.byte_s * kept, now

    def observe_link(self, nbytes: int, seconds: float) -> None:
        self._link_samples += 1
        rise = max(_RISE, 1 / (self._link_samples + 1))  # the first sample also paid for dialling
        if nbytes >= _BULK_BYTES and seconds > self.latency_s:
            error = (seconds - self.latency_s) / nbytes - self.byte_s
            self.byte_s += error * (rise if error > 0 else _FALL)
        else:
            error = max(0.0, seconds - nbytes * self.byte_s) - self.latency_s
            self.latency_s += error * (rise if error > 0 else _FALL)


class Devices:
    """Devices by replica id. An entry goes when no pool and no ticket refers to it."""

    def __init__(self) -> None:
        self._devices: WeakValueDictionary[str, Device] = WeakValueDictionary()

    def __len__(self) -> int:
        return len(self._devices)

    def get(self, replica_id: str) -> Device:
        if (device := self._devices.get(replica_id)) is None:
            device = self._devices[replica_id] = Device()
        return device
