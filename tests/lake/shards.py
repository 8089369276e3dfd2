"""Lakes in which a few records make a section large."""


def shrink_shards(monkeypatch, shard_bytes=1000):
    monkeypatch.setattr("buslake.lake.log.checkpoints.RECENT_BYTES", 150)
    monkeypatch.setattr("buslake.lake.log.checkpoints.SHARD_BYTES", shard_bytes)
