"""Every relation of a lake: what each source describes, and the `meta` tables over them."""

from buslake.can import views as can
from buslake.lake.log.snapshot import Snapshot
from buslake.lake.sql import meta
from buslake.lake.sql.relations import Relation
from buslake.mqtt import views as mqtt
from buslake.neutron.sql import views as neutron


def describe(snapshot: Snapshot) -> list[Relation]:
    relations = [*can.relations(snapshot), *mqtt.relations(snapshot), *neutron.relations(snapshot)]
    counts = {**can.SOURCE_COLUMNS, **mqtt.SOURCE_COLUMNS, **neutron.SOURCE_COLUMNS}
    return [*relations, *meta.relations(snapshot, relations, counts)]
