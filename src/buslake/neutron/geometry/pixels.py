"""A run's pixels: from its `nexus_structure`, else from an IDF, joined with its detector-spectrum map."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import xxhash

from buslake.errors import BadInputError
from buslake.neutron.geometry import components, idf, nexus
from buslake.neutron.geometry.idf_folder import MAX_IDF_MIB, IdfFolder
from buslake.neutron.geometry.model import Bank, Geometry
from buslake.neutron.geometry.motors import Motors, notes_on
from buslake.neutron.records import MotorReading, StartRecord
from buslake.neutron.rows import from_columns
from buslake.neutron.schemas.run_control import RunStart, SpectrumMap
from buslake.neutron.tables import GEOMETRIES
from buslake.neutron.xmlfile import parse_xml, read_text

_STRUCTURE = "nexus_structure"
_MAP_IGNORED = "the detector-spectrum map is ignored: n_spectra is not the length of its arrays"
_PROBLEMS_NAMED = 10


@dataclass(frozen=True)
class RunPixels:
    """A run's rows of `geometries`, with where they came from and what could not be placed."""

    rows: pa.Table
    geometry_id: str | None
    """A digest of the rows, if there are any."""
    origin: str | None
    note: str | None
    components: str
    motors: list[MotorReading]
    """The logs that the positions depend on, with the values that were used."""
    idf: str | None
    """The text of the IDF, if that is the origin."""


class PixelLocator:
    """Finds a run's pixels. A fault in the geometry is reported in the note, and never raised."""

    def __init__(self, idf_folder: str | None, instrument: str, facilities: str | None = None) -> None:
        self._folder = IdfFolder(idf_folder, facilities) if idf_folder else None
        self._instrument = instrument
        self._fixed: tuple[str, Geometry] | None = None
        """The last IDF whose positions are the same in every run."""

    def can_place_again(self, start: StartRecord) -> bool:
        """Whether the origin of a released run is at hand. One with no geometry waits for an IDF."""
        if start.geometry == _STRUCTURE:
            return True
        return self._folder is not None and (self._folder.path / (start.geometry or "")).exists()

    def locate(self, run: RunStart, readings: Sequence[MotorReading] = ()) -> RunPixels:
        mapping = run.spectrum_map
        is_sound = mapping.declared == len(mapping.spectra) == len(mapping.detectors)
        usable = mapping if mapping.declared and is_sound else None
        problems = [_MAP_IGNORED] if mapping.declared and not is_sound else []
        return self._place(run.texts, run.start.start_ns, usable, readings, problems)

    def locate_again(
        self,
        start: StartRecord,
        texts: Mapping[str, str],
        mapping: SpectrumMap | None,
        readings: Sequence[MotorReading],
    ) -> RunPixels:
        """Place a stored run from its row of `run_starts`, with the IDF that it had before."""
        problems = [_MAP_IGNORED] if _MAP_IGNORED in (start.geometry_note or "") else []
        idf_name = None if start.geometry == _STRUCTURE else start.geometry
        return self._place(texts, start.start_ns, mapping, readings, problems, idf_name)

    def _place(
        self,
        texts: Mapping[str, str],
        start_ns: int,
        mapping: SpectrumMap | None,
        readings: Sequence[MotorReading],
        problems: list[str],
        idf_name: str | None = None,
    ) -> RunPixels:
        start = datetime.fromtimestamp(start_ns / 1e9, UTC)
        motors = Motors(readings)
        geometry, origin, definition = Geometry(), _STRUCTURE, None
        if texts[_STRUCTURE].strip():
            geometry = _read(lambda: nexus.read(texts[_STRUCTURE], motors), _STRUCTURE, problems)
        detectors = [bank for bank in geometry.banks if not bank.is_monitor]
        awaits_logs = bool(detectors) and any(reading.value is None for reading in motors.asked.values())
        is_placed = awaits_logs or any(np.isfinite(bank.positions).any() for bank in detectors)
        if not is_placed and (found := self._definition(texts, start, idf_name, problems)):
            name, text = found
            its_motors = Motors(readings)
            defined = _read(lambda: self._read_idf(name, text, start, its_motors), name, problems)
            if defined.banks:
                geometry, origin, definition, motors = defined, name, text, its_motors
        if not geometry.banks:
            problems.append("no geometry" + ("" if self._folder else ", and no idf_folder is set"))
        asked = list(motors.asked.values())
        with np.errstate(all="ignore"):
            described = components.describe(geometry, problems)
        rows, geometry_id = _rows(geometry.banks, mapping, problems)
        problems += notes_on(asked)
        more = [f"and {len(problems) - _PROBLEMS_NAMED} more"] if len(problems) > _PROBLEMS_NAMED else []
        note = "; ".join(problem[:300] for problem in problems[:_PROBLEMS_NAMED] + more)
        return RunPixels(
            rows, geometry_id, origin if geometry.banks else None, note or None, described, asked, definition
        )

    def _definition(
        self, texts: Mapping[str, str], start: datetime, name: str | None, problems: list[str]
    ) -> tuple[str, str] | None:
        """The name and the text of a run's IDF."""
        if name and texts.get("idf"):
            return name, texts["idf"]
        if self._folder is None:
            return None
        try:
            instrument = texts["instrument_name"] or self._instrument
            path = self._folder.path / name if name else self._folder.in_force(instrument, start)
            return path.name, read_text(path, MAX_IDF_MIB)
        except (BadInputError, OSError) as error:
            problems.append(str(error))
            return None

    def _read_idf(self, name: str, text: str, start: datetime, motors: Motors) -> Geometry:
        if self._fixed and self._fixed[0] == text:
            return self._fixed[1]
        root = parse_xml(text, name)
        geometry = idf.read(root, start, motors)
        is_dated = any(value.attrib.keys() & {"valid-from", "valid-to"} for value in root.iter("value"))
        self._fixed = None if motors.asked or is_dated else (text, geometry)
        return geometry


def _read(read: Callable[[], Geometry], origin: str, problems: list[str]) -> Geometry:
    try:
        with np.errstate(all="ignore"):  # a position that overflows ends as NULL
            geometry = read()
    except Exception as error:  # if this were raised, the same message would stop every restart
        problems.append(f"{origin} cannot be read: {error}")
        return Geometry()
    problems += geometry.problems
    return geometry


def _rows(
    banks: Sequence[Bank], mapping: SpectrumMap | None, problems: list[str]
) -> tuple[pa.Table, str | None]:
    """A row per id, and the digest of the rows. Monitors may reuse the ids of detectors, since they stream apart."""
    ids = np.concatenate([np.zeros(0, np.int64), *(bank.ids for bank in banks)])
    extra = np.setdiff1d(mapping.detectors, ids) if mapping else ids[:0]
    banks = [*banks, Bank("", extra, np.full((len(extra), 3), np.nan), False)]
    bank_of = np.repeat(np.arange(len(banks), dtype=np.int32), [len(bank.ids) for bank in banks])
    ids = np.concatenate([ids, extra])
    monitors = np.array([bank.is_monitor for bank in banks])[bank_of]
    keys = ids * 2 + monitors.astype(np.int64)  # the lowest bit keeps a monitor apart from a detector
    _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
    ids = ids[firsts]
    bank_of = bank_of[firsts]
    positions = np.concatenate([bank.positions for bank in banks])[firsts]
    if (counts > 1).any():
        problems.append(f"ids that are given to several pixels are not placed, such as {ids[counts > 1][0]}")
    unplaced = (counts > 1) | ~np.isfinite(positions).all(axis=1)
    positions[unplaced] = 0
    spectra = ids
    unmapped = np.zeros(len(ids), bool)
    if mapping:
        detectors, places = np.unique(mapping.detectors, return_index=True)
        found = np.searchsorted(detectors, ids).clip(max=len(detectors) - 1)
        spectra = mapping.spectra[places[found]]
        unmapped = detectors[found] != ids
    texts = {
        "component": [bank.component or None for bank in banks],
        "shape": [bank.shape for bank in banks],
        "shape_json": [bank.shape_json for bank in banks],
    }
    digest = xxhash.xxh3_64(repr(texts).encode())
    for values in (ids, bank_of, positions, unplaced, spectra, unmapped, monitors[firsts]):
        digest.update(np.ascontiguousarray(values).ravel().data)
    columns = {
        "pixel_id": ids,
        **{axis: pa.array(positions[:, column], mask=unplaced) for column, axis in enumerate("xyz")},
        "spectrum": pa.array(spectra, mask=unmapped),
        "is_monitor": monitors[firsts],
        **{
            name: pa.array(words, pa.string()).dictionary_encode().take(bank_of)
            for name, words in texts.items()
        },
        "geometry_id": digest.hexdigest(),
    }
    return from_columns(GEOMETRIES, len(ids), columns), digest.hexdigest() if len(ids) else None
