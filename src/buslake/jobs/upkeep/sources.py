"""Each source's part in forgetting and in repairing. A new source adds itself to both."""

from buslake.can.upkeep.forgetting import forget_logs
from buslake.can.upkeep.losses import record_lost_logs
from buslake.mqtt.upkeep.forgetting import forget_trials
from buslake.mqtt.upkeep.losses import record_lost_trials
from buslake.neutron.upkeep.forgetting import forget_streams
from buslake.neutron.upkeep.losses import record_lost_updates

FORGETTERS = {forget_logs: {"device"}, forget_trials: {"trial"}, forget_streams: {"run"}}
"""Each with the selectors of its own. A source is passed over when another's selector is given."""
LOSS_RECORDERS = (record_lost_logs, record_lost_trials, record_lost_updates)
