"""Waiting until every member has come, ahead of a call that nothing could free a rank from if one stayed away."""

import torch.distributed as dist

from monarch.collectives.activity import Activity
from monarch.collectives.ledger import Op


def meet(activity: Activity, op: Op, store: dist.Store, size: int) -> None:
    """All the members return, or all raise. `store` has keys for this meeting alone."""
    waits = activity.waits

    def decide(verdict: str) -> bytes:
        # The first verdict stands for all, so no member goes in while another turns back.
        return store.compare_set("verdict", "", verdict)

    is_last = store.add("arrived", 1) == size
    pause = 0.001
    try:
        while not is_last and not store.check(["verdict"]) and waits.release_reason is None:
            waits.sleep(op, lambda wake: None, pause)
            pause = min(2 * pause, 0.02)
    except KeyboardInterrupt:
        if decide("stop") == b"go":
            activity.stop_at_next = True
            return
        waits.has_failed = True
        raise
    if decide("go" if is_last else "stop") != b"go":
        waits.release(waits.release_reason or f"another rank was stopped in its {op.name}")
        waits.check(op.name)
