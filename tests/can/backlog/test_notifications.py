"""Which events are emitted to Prefect."""

from buslake.can.settings import DecodeSettings
from buslake.jobs import backlog, uploads
from buslake.jobs.runner import Runner
from tests.can.builders import put
from tests.can.rules import DBC, event, heats


def test_only_events_in_new_uploads_are_emitted(folder, lake):
    def emitted(files, job=DecodeSettings):
        sent, runner = [], Runner()
        runner.emit = lambda events: sent.extend(
            (event.name, event.payload["SignalValue"]) for event in events
        )
        (uploads if job is DecodeSettings else backlog).run(job(input=put(folder, files), lake=lake), runner)
        return sent

    assert emitted({"a.dbc": DBC, "events.json": {"events": [event()]}, "1.MF4": heats([0, 11, 1])}) == []
    assert emitted({"2.MF4": heats([12], 100, split=2)}) == [("buslake.event.start", 12)]
    assert emitted({"2.MF4": heats([12, 2], 100, split=2)}) == [("buslake.event.stop", 2)]
    assert emitted({"3.MF4": heats([13], 200, split=3)}, backlog.BacklogSettings) == []
    assert emitted({"a.dbc": DBC.replace("0|8@1+ (1,0)", "0|8@1+ (1,1)")}) == []
