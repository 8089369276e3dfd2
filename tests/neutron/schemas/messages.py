"""Messages of the schemas that ESS and ISIS send beside events. Times are in seconds after `T0`."""

import numpy as np
import streaming_data_types as public
from streaming_data_types.alarm_al00 import Severity
from streaming_data_types.dataarray_da00 import Variable
from streaming_data_types.epics_connection_ep01 import ConnectionInfo

from buslake.demo import neutron_wire as wire
from tests.neutron.beamline import ns


def alarm(at, source, severity, message=""):
    return public.serialise_al00(source, ns(at), Severity[severity], message)


def unit(at, source, name):
    return wire.encode("un00", {0: source, 1: np.int64(ns(at)), 2: name})


def veto_mask(at, mask):
    return wire.encode("vc00", {0: np.int64(ns(at)), 1: np.uint32(mask), 2: ["fifo", "chopper"]})


def frame(at, vetos=0, charge=1.0):
    return wire.encode("pu00", {0: "dae", 2: np.int64(ns(at)), 3: np.uint32(vetos), 5: np.float32(charge)})


def spectrum_map(spectra, detectors):
    arrays = {0: np.array(spectra, "<i4"), 1: np.array(detectors, "<i4")}
    return wire.encode("df12", {**arrays, 2: np.int32(len(spectra))})


def by_period(at, counts, source="monitors"):
    """An hs01 as ISIS sends it. The spectra count from 1, and each bin of the time of flight is 10 wide."""
    periods, spectra, bins = counts.shape
    axes = [
        {"length": periods, "label": "period", "bin_boundaries": np.arange(periods + 1.0)},
        {"length": spectra, "label": "spectrum", "bin_boundaries": np.arange(spectra + 1) + 0.5},
        {
            "length": bins,
            "label": "Time of flight",
            "unit": "us",
            "bin_boundaries": np.arange(bins + 1) * 10.0,
        },
    ]
    fields = {
        "source": source,
        "timestamp": ns(at),
        "current_shape": list(counts.shape),
        "dim_metadata": axes,
    }
    return public.serialise_hs01(fields | {"data": counts.astype(float), "errors": counts / 2})


def one_of_each(at):
    """A message of each schema that a lake of format 1 holds raw."""
    signal = Variable("signal", np.array([3, 4], "u4"), ["frame_time"], unit="counts")
    edges = Variable("frame_time", np.array([0, 10, 20], "i4"), ["frame_time"], unit="us")
    return [
        public.serialise_da00("cbm", ns(at), [signal, edges]),
        public.serialise_ad00("camera", 7, ns(at), np.array([[1, 2, 3], [4, 5, 6]], "u2")),
        public.serialise_se00("strain", 2, ns(at), 1000, 0, np.array([1.5, 2.5, 3.5])),
        alarm(at, "heat", "INVALID", "UDF"),
        public.serialise_ep01(ns(at), ConnectionInfo.CONNECTED, "heat", "forwarder"),
        unit(at, "heat", "K"),
        veto_mask(at, 2),
        spectrum_map([1, 1], [11, 12]),
    ]
