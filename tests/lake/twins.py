"""Logs whose frames go to two tables, so that a half-applied commit would show."""

from tests.can.builders import SPEED_DBC, log
from tests.can.rules import event

DBC = SPEED_DBC + SPEED_DBC.replace("256 Speed", "257 Twin")
EVENTS = {
    "events": [
        event(
            messages_filtered_list=[["CAN1_Speed"]],
            trigger_signals=["Kph"],
            lower_threshold=1,
            upper_threshold=3,
        )
    ]
}


def twins(values, split):
    return log(
        [(value, identifier, [value, 0]) for value in values for identifier in (256, 257)], split=split
    )
