"""Handing events to the Prefect server."""

from collections.abc import Sequence

import httpx
from prefect import get_client
from prefect.events import Event, RelatedResource, Resource
from prefect.events.related import related_resources_from_run_context
from prefect.utilities.asyncutils import run_coro_as_sync
from prefect.utilities.collections import batched_iterable

from buslake.errors import TransientError
from buslake.jobs.runner import Announcement

_PER_REQUEST = 500


def deliver(announcements: Sequence[Announcement]) -> None:
    """Return once the server has taken them all. Prefect's `emit_event` would only queue them for a websocket."""
    try:
        run_coro_as_sync(_post(announcements))
    except httpx.HTTPError as error:
        reason = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else repr(error)
        raise TransientError(f"the Prefect server did not take them ({reason})") from None


async def _post(announcements: Sequence[Announcement]) -> None:
    async with get_client() as client:
        related: list[RelatedResource] = await related_resources_from_run_context(client)
        for batch in batched_iterable(announcements, _PER_REQUEST):
            events = [
                Event(event=name, resource=Resource(resource), related=related, payload=payload)
                for name, resource, payload in batch
            ]
            await client.request("POST", "/events", json=[event.model_dump(mode="json") for event in events])
