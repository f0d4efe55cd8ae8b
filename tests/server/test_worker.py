from unittest.mock import Mock

import pytest

from experts.errors import ReplicaFault
from experts.server.schedule.queue import QueuedTask, Task
from experts.server.schedule.worker import Worker


@pytest.mark.parametrize("as_guest", [True, False])
def test_a_thread_that_cannot_be_prepared_fails_its_request_and_gives_up_the_turn(as_guest):
    prepare = Mock(side_effect=[RuntimeError("no context"), None])
    worker = Worker(prepare)
    jobs = [QueuedTask(Task(lambda: "reply", 0.0), "client", None) for _ in range(3)]
    try:
        for job in jobs:
            worker.submit(job, as_guest)
            assert job.wait(10)
    finally:
        worker.stop(10)
    assert isinstance(jobs[0].error, ReplicaFault)
    assert "no context" in str(jobs[0].error)
    assert [job.reply for job in jobs] == [None, "reply", "reply"]
    assert prepare.call_count == 2
