"""A run's pixels: from its `nexus_structure`, else from an IDF, joined with its detector-spectrum map."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from buslake.errors import BadInputError, SettingsError
from buslake.neutron.geometry import idf, nexus
from buslake.neutron.geometry.model import Bank, Geometry
from buslake.neutron.rows import from_columns
from buslake.neutron.schemas.run_control import RunStart, SpectrumMap
from buslake.neutron.tables import GEOMETRIES
from buslake.neutron.xmlfile import read_xml

MAX_IDF_MIB = 128
_PROBLEMS_NAMED = 10


@dataclass(frozen=True)
class RunPixels:
    """A run's rows of `geometries`, with where they came from and what could not be placed."""

    rows: pa.Table
    geometry_id: str | None
    """A digest of the rows, if there are any."""
    origin: str | None
    note: str | None


class PixelLocator:
    def __init__(self, idf_folder: str | None, instrument: str) -> None:
        self._folder = Path(idf_folder).expanduser() if idf_folder else None
        self._instrument = instrument
        if self._folder and not self._folder.is_dir():
            raise SettingsError(f"idf_folder: {idf_folder} is not a folder")

    def locate(self, run: RunStart) -> RunPixels:
        """Find a run's pixels. A fault in the geometry is reported in the note, and never raised."""
        problems: list[str] = []
        banks: list[Bank] = []
        origin = None
        structure = run.texts["nexus_structure"]
        if structure.strip():
            origin = "nexus_structure"
            banks = _banks(lambda: nexus.read(structure), origin, problems)
        any_placed = any(np.isfinite(bank.positions).any() for bank in banks if not bank.is_monitor)
        if self._folder and not any_placed:
            name = run.texts["instrument_name"] or self._instrument
            if path := _definition_in_force(self._folder, name, run.start.start_ns, problems):
                defined = _banks(lambda: _read_idf(path, path.stat().st_mtime_ns), path.name, problems)
                if defined:
                    banks = defined
                    origin = path.name
        if not banks:
            origin = None
            problems.append("no geometry" + ("" if self._folder else ", and no idf_folder is set"))
        rows, geometry_id = _rows(banks, _usable_map(run.spectrum_map, problems), problems)
        more = [f"and {len(problems) - _PROBLEMS_NAMED} more"] if len(problems) > _PROBLEMS_NAMED else []
        note = "; ".join(problem[:300] for problem in problems[:_PROBLEMS_NAMED] + more)
        return RunPixels(rows, geometry_id, origin, note or None)


def _banks(read: Callable[[], Geometry], origin: str, problems: list[str]) -> list[Bank]:
    try:
        with np.errstate(all="ignore"):  # a position that overflows ends as NULL
            geometry = read()
    except Exception as error:  # if this were raised, the same message would stop every restart
        problems.append(f"{origin} cannot be read: {error}")
        return []
    problems += geometry.problems
    return geometry.banks


@lru_cache(maxsize=1)
def _read_idf(path: Path, modified_ns: int) -> Geometry:
    """Read an IDF, or give the last one read. The result is shared, so callers must not change it."""
    return idf.read(read_xml(path, MAX_IDF_MIB))


@lru_cache(maxsize=256)
def _validity(path: Path, modified_ns: int) -> tuple[datetime, datetime]:
    root = read_xml(path, MAX_IDF_MIB)
    dates = (root.get("valid-from") or "0001-01-01", root.get("valid-to") or "9999-01-01")
    first, last = (
        instant.replace(tzinfo=instant.tzinfo or UTC) for instant in map(datetime.fromisoformat, dates)
    )
    return first, last


def _definition_in_force(folder: Path, instrument: str, start_ns: int, problems: list[str]) -> Path | None:
    """Of the instrument's files that are valid at the run's start, the one with the latest valid-from."""
    start = datetime.fromtimestamp(start_ns / 1e9, UTC)
    valid = []
    for path in sorted(folder.glob("*.[xX][mM][lL]")):
        if path.name.casefold().startswith(f"{instrument}_definition".casefold()):
            try:
                first, last = _validity(path, path.stat().st_mtime_ns)
            except (BadInputError, ValueError, OSError) as error:
                problems.append(f"{path.name} may be the definition in force, and cannot be read: {error}")
                return None
            if first <= start <= last:
                valid.append((first, path))
    if not valid:
        problems.append(f"no {instrument}_Definition*.xml in {folder} is valid on {start:%Y-%m-%d}")
    return max(valid)[1] if valid else None


def _usable_map(mapping: SpectrumMap, problems: list[str]) -> SpectrumMap | None:
    if mapping.declared and not mapping.declared == len(mapping.spectra) == len(mapping.detectors):
        problems.append("the detector-spectrum map is ignored: n_spectra is not the length of its arrays")
        return None
    return mapping if mapping.declared else None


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
