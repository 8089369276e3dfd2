"""What each function for custom messages needs and makes. The vendor's four are in `derived.functions`."""

from typing import NamedTuple


class CustomFunction(NamedTuple):
    path: str
    """Where the function to apply is, as `module:function`."""
    needs: tuple[str, ...] = ()
    """The signals that it reads by name."""
    makes: tuple[str, ...] | None = ()
    """The columns that it makes, or None if only running it would tell."""
    keeps_inputs: bool = False
    """Whether its input columns can appear in its result, so that all of them have to be read."""
    uses_geofences: bool = False
    has_state: bool = False
    """Whether it looks at the last row of the day before."""
    needs_whole_day: bool = False


BUILT_IN = {
    "resample": CustomFunction("buslake.can.derived.functions:resample", keeps_inputs=True),
    "combine_dtcs": CustomFunction(
        "buslake.can.derived.functions:combine_dtcs",
        needs=("DM01_SPN", "DM01_SPN_High"),
        makes=("SA", "DM01_SPN_Final"),
        keeps_inputs=True,
    ),
    "custom_geofences": CustomFunction(
        "buslake.can.derived.functions:custom_geofences",
        needs=("Latitude", "Longitude"),
        makes=("GeofenceId",),
        uses_geofences=True,
    ),
    "delta_distance": CustomFunction(
        "buslake.can.derived.functions:delta_distance",
        needs=("DistanceTrip", "Speed", "SpeedValid"),
        makes=("DeltaDistance", "DeltaDistanceHighSpeed", "DeltaDistanceLowSpeed"),
        has_state=True,
    ),
}


def users_function(path: str) -> CustomFunction:
    """Describe a function of the user's. Nothing is known of it, so it is given everything."""
    return CustomFunction(
        path, makes=None, keeps_inputs=True, uses_geofences=True, has_state=True, needs_whole_day=True
    )
