import queue

import pytest

from monarch.runtime.queues import get_within


@pytest.mark.timeout(30)
def test_a_wait_whose_time_runs_out_at_once_still_ends():
    items = queue.SimpleQueue()
    for number in range(30_000):
        with pytest.raises(queue.Empty):
            get_within(items, 1e-9)
        items.put(number)
        assert get_within(items, 1e-9) == number
