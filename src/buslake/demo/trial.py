"""A generated search-and-rescue trial, in the shape of the testbed's `.metadata` exports."""

import json
import random
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from uuid import UUID

import msgspec

START = datetime(2022, 3, 24, 18, 30, tzinfo=UTC)
_CALLSIGNS = ("Red", "Green", "Blue")
_BLOCKS = ("block_victim_1", "block_victim_proximity", "gravel", "marker_block", "wooden_door")
_PHRASES = ("there is a victim here", "clear the rubble in {room}", "I’m on my way", "meet me in {room}")  # noqa: RUF001


def trial_name(seed: int) -> str:
    return (
        f"NotHSRData_TrialMessages_Trial-T{seed:06d}_Team-TM{seed // 2:06d}_Member-na_"
        "CondBtwn-ASI-Demo-TA1_CondWin-na_Vers-1.metadata"
    )


def write_trial(folder: Path, messages: int, seed: int = 1, rate: float = 100, agents: int = 12) -> Path:
    """Write an export header and so many messages, `rate` a second, and return the file.

    As in real trials, player state and field of view are most of the lines, and location events
    were refused by Elasticsearch. Each of the `agents` adds a quiet topic with keys of its own.
    """
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / trial_name(seed)
    with path.open("wb") as file:
        documents = _Game(seed, rate, agents).documents(messages)
        file.writelines(msgspec.json.encode(document) + b"\n" for document in documents)
    return path


class _Game:
    """Three players who walk about, and the messages that the testbed would publish about them."""

    def __init__(self, seed: int, rate: float, agents: int) -> None:
        self.random = random.Random(seed)
        self.seed = seed
        self.rate = rate
        self.agents = agents
        self.trial_id = self._uuid()
        self.experiment_id = self._uuid()
        self.players = [f"P{seed * 3 + number:06d}" for number in range(3)]
        self.entity_ids = {player: self._uuid() for player in self.players}
        self.places = {player: [-2150.0, 20.0 + 10 * n] for n, player in enumerate(self.players)}
        self.scores = dict.fromkeys(self.players, 0)
        self.number = 0
        self.now = ""

    def documents(self, messages: int) -> Iterator[dict[str, Any]]:
        described = {
            "name": f"Generated trial {self.seed}",
            "date": "2022-03-24T18:30:00.0000Z",
            "experimenter": "buslake demo",
            "subjects": self.players,
            "trial_number": f"T{self.seed:06d}",
            "condition": "1",
            "notes": [],
            "testbed_version": "3.5.2",
            "experiment_name": "Demo",
            "experiment_mission": "Saturn_A",
        }
        exported = "2022-03-25T09:00:00.000Z"
        yield {
            "header": {"timestamp": exported, "message_type": "export", "version": "0.6"},
            "msg": self._msg(exported, "metadata-web", "trial"),
            "data": {"index": "logstash-demo", "metadata": {"trial": described}},
        }
        clients = [
            {"callsign": c, "participant_id": p} for c, p in zip(_CALLSIGNS, self.players, strict=True)
        ]
        for number in range(messages):
            self.number = number
            moment = START + timedelta(days=self.seed - 1, seconds=self.number / self.rate)
            self.now = moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
            if self.number in (0, messages - 1):
                data = described | {"client_info": clients}
                yield self._line("trial", "trial", "stop" if self.number else "start", data, "gui")
            elif self.number in (1, messages - 2):
                state = {"mission": "Saturn_A", "mission_state": "Start" if self.number == 1 else "Stop"}
                yield self._line("observations/events/mission", "event", "Event:MissionState", state)
            else:
                yield self._random_message()

    def _random_message(self) -> dict[str, Any]:
        """Make one message of the mission. Each topic has about the share that it has in real trials."""
        draw = self.random.random()
        player = self.random.choice(self.players)
        elapsed_ms = int(self.number / self.rate * 1000)
        left_s = max(17 * 60 - elapsed_ms // 1000, 0)
        data: dict[str, Any] = {
            "participant_id": player,
            "mission_timer": f"{left_s // 60} : {left_s % 60}",
            "elapsed_milliseconds": elapsed_ms,
        }
        room = f"room {int(self.places[player][0]) % 40}"
        if draw < 0.47:
            return self._line("observations/state", "observation", "state", data | self._move(player))
        if draw < 0.87:
            blocks = [self._block(player) for _ in range(self.random.choice((0, 0, 1, 2, 5)))]
            data = {"playername": player, "observation": self.number, "blocks": blocks}
            return self._line("agent/pygl_fov/player/3d/summary", "observation", "FoV", data, "PyGL_FoVAgent")
        if draw < 0.90:
            data["locations"] = [{"id": room.replace(" ", "_"), "name": room}]
            line = self._line("observations/events/player/location", "event", "Event:location", data)
            line["error"] = {"data": json.dumps(line.pop("data")), "reason": "mapper_parsing_exception"}
            return line
        if draw < 0.92:
            data |= {"text": self.random.choice(_PHRASES).format(room=room), "id": self._uuid()}
            return self._line("agent/asr/final", "observation", "asr:transcription", data, "speech_analyzer")
        if draw < 0.93 or not self.agents:
            self.scores[player] += 10
            data["scoreboard"] = {**self.scores, "TeamScore": sum(self.scores.values())}
            return self._line("observations/events/scoreboard", "observation", "Event:Scoreboard", data)
        agent = self.random.randrange(self.agents)
        data |= {f"measure_{agent}_{n}": round(self.random.random(), 4) for n in range(2 + agent % 9)}
        return self._line(f"agent/ac/agent_{agent}/measures", "agent", "Measures", data, f"AC_agent_{agent}")

    def _move(self, player: str) -> dict[str, Any]:
        place = self.places[player]
        step = (
            [self.random.gauss(0, 0.2), self.random.gauss(0, 0.2)] if self.random.random() < 0.7 else [0, 0]
        )
        place[:] = place[0] + step[0], place[1] + step[1]
        return {
            "observation_number": self.number,
            "timestamp": self.now,
            "entity_type": "human",
            "id": self.entity_ids[player],
            "world_time": 12000,
            "total_time": 2555616 + self.number // 5,
            "x": place[0],
            "y": 60,
            "z": place[1],
            "yaw": round(self.random.uniform(-180, 180), 5),
            "pitch": round(self.random.gauss(5, 10), 6),
            "motion_x": step[0],
            "motion_y": 0,
            "motion_z": step[1],
            "life": 20,
        }

    def _block(self, player: str) -> dict[str, Any]:
        x, z = (int(axis) + self.random.randrange(-6, 7) for axis in self.places[player])
        left, top = self.random.randrange(600), self.random.randrange(440)
        return {
            "location": [x, 60, z],
            "type": self.random.choice(_BLOCKS),
            "number_pixels": self.random.randrange(1, 1600),
            "bounding_box": {"x": [left, left + 40], "y": [top, top + 40]},
        }

    def _line(
        self, topic: str, kind: str, sub_type: str, data: dict[str, Any], source: str = "simulator"
    ) -> dict[str, Any]:
        return {
            "@timestamp": self.now,
            "data": data,
            "header": {"timestamp": self.now, "message_type": kind, "version": "1.1"},
            "host": "0123456789ab",
            "msg": self._msg(self.now, source, sub_type),
            "@version": "1",
            "topic": topic,
        }

    def _msg(self, time: str, source: str, sub_type: str) -> dict[str, str]:
        ids = {"experiment_id": self.experiment_id, "trial_id": self.trial_id}
        return ids | {"timestamp": time, "source": source, "sub_type": sub_type, "version": "1.0"}

    def _uuid(self) -> str:
        return str(UUID(int=self.random.getrandbits(128), version=4))
