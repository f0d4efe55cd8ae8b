import pytest

from experts.server.schedule import capacity


@pytest.fixture(autouse=True, scope="module")
def servers_in_this_process_are_timed_briefly():
    """No test here depends on a capacity, and measuring one well takes longer than most of them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(capacity, "_FIXED_TRIALS", 2)
        patch.setattr(capacity, "_MAX_ROWS", 16)
        yield
