"""The lines by which a capture is followed."""

import logging
from types import SimpleNamespace

from buslake.jobs import capture_display
from buslake.jobs.runner import Runner
from buslake.neutron.capture.loop import CaptureStatus


def test_the_log_has_the_true_mean_rate_and_soon_tells_how_it_goes_after_an_outage(monkeypatch, caplog):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(capture_display, "time", SimpleNamespace(monotonic=lambda: clock.now))
    caplog.set_level(logging.INFO, "buslake.capture")
    display = capture_display.StatusDisplay(Runner())

    def lines(*steps, outage=None):
        caplog.clear()
        for seconds, events in steps:
            clock.now += seconds
            display(CaptureStatus(events / seconds, 0, 0, None, outage))
        return [message.partition(",")[0] for message in caplog.messages]

    assert lines((1, 100)) == ["100 events/s"]
    assert lines((3, 0), (1, 400)) == ["100 events/s"]  # what came during a picture is read after it
    assert 9 <= len(lines(*[(1, 100)] * 420)) <= 12
    assert lines(*[(1, 0)] * 100, outage="no answer") == ["no answer"] * 2
    assert lines((1, 0), *[(1, 200)] * 5)[::2] == ["the broker answers again", "200 events/s"]
