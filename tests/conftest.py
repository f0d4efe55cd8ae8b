import psutil
import pytest
import torch

from tests.helpers import eventually

# Several servers share the cores, and results are compared bit for bit with this process's.
torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="module")
def no_process_outlives_a_test_file():
    yield

    def running():
        children = psutil.Process().children(recursive=True)
        return [
            c for c in children if c.status() != "zombie" and "resource_tracker" not in " ".join(c.cmdline())
        ]

    eventually(lambda: not running(), 10)
