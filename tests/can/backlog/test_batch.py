"""What batches share while they run side by side."""

import time
from concurrent.futures import ThreadPoolExecutor

from buslake.can.backlog import batch


def test_batches_that_start_together_share_one_pool_of_decoders(monkeypatch):
    def slow_pool(*arguments, **options):
        time.sleep(0.05)
        return object()

    monkeypatch.setattr(batch, "_pools", {})
    monkeypatch.setattr(batch, "ThreadPoolExecutor", slow_pool)
    with ThreadPoolExecutor(4) as batches:
        assert len(set(batches.map(batch._decoder_pool, [2] * 4))) == 1
