"""What batches share while they run side by side."""

import time
from concurrent.futures import ThreadPoolExecutor

from buslake.can.backlog import feeding


def test_batches_that_start_together_share_one_pool_of_decoders(monkeypatch):
    def slow_pool(*arguments, **options):
        time.sleep(0.05)
        return object()

    monkeypatch.setattr(feeding, "_pools", {})
    monkeypatch.setattr(feeding, "ThreadPoolExecutor", slow_pool)
    with ThreadPoolExecutor(4) as batches:
        assert len(set(batches.map(feeding.decoder_pool, [2] * 4))) == 1
