"""Marking the trial files whose rows a repair found lost."""

from msgspec.structs import replace

from buslake.lake.log.records import REJECTS
from buslake.lake.upkeep.loss import Loss
from buslake.mqtt.records import CONTENTS, INPUTS, KIND, file_reject_owner


def record_lost_trials(loss: Loss) -> None:
    transaction = loss.transaction
    owners = loss.owners(lambda table: table == REJECTS or table.startswith(f"{KIND}/"))
    if not owners:
        return
    sources = transaction.snapshot.items(INPUTS)
    for owner in owners:
        if (content := transaction.get(CONTENTS, owner)) and not content.is_forgotten:
            transaction.put(CONTENTS, owner, replace(content, is_lost=True))
            copies = [path for path, source in sources.items() if source.owner == owner]
            loss.report_input(content.path, *copies)
            if (source := sources.get(content.path)) and source.status != "rejected":
                transaction.put(INPUTS, content.path, replace(source, status="lost"))
    for path, source in sources.items():
        if source.status == "rejected" and file_reject_owner(path) in owners:
            transaction.put(INPUTS, path, replace(source, stamp=""))  # as if it had changed
            loss.report_input(path, is_needed=False)
