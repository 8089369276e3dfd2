"""The process of our own Prefect server."""

from contextvars import ContextVar

import uvicorn
from prefect.server.api.server import create_app
from sqlalchemy import Engine, event
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from buslake.deployments.server import HOST

_ATTEMPTS = 3
_is_repeat = ContextVar("is_repeat", default=False)


def _lock_first(
    _: object, __: object, statement: str, parameters: object, *___: object
) -> tuple[str, object]:
    if statement == "BEGIN DEFERRED" and _is_repeat.get():
        statement = "BEGIN IMMEDIATE"
    return statement, parameters


def retrying(app: ASGIApp) -> ASGIApp:
    """Handle a request again when Prefect answers 503, as its Python client would and its UI does not.

    Many of its routes read and then write in one transaction. SQLite refuses that write at once, whatever
    its timeout, if anybody else wrote in between: a run that logs is enough. The repeat waits for the
    write lock before it reads, so it cannot lose again.
    """
    event.listen(Engine, "before_cursor_execute", _lock_first, retval=True)

    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        request: list[Message] = []

        async def is_refused(may_retry: bool) -> bool:
            unread, refused = request.copy(), False

            async def read() -> Message:
                if unread:
                    return unread.pop(0)
                request.append(await receive())
                return request[-1]

            async def write(message: Message) -> None:
                nonlocal refused
                refused |= may_retry and message.get("status") == 503
                if not refused:
                    await send(message)

            try:
                await app(dict(scope), read, write)
            except Exception:  # Starlette raises the error again once it has answered
                if not refused:
                    raise
            return refused

        for attempt in range(1, _ATTEMPTS + 1):
            _is_repeat.set(attempt > 1)
            if not await is_refused(may_retry=attempt < _ATTEMPTS):
                break

    return handle


def main(port: str) -> None:
    app = retrying(create_app(final=True))
    uvicorn.run(app, host=HOST, port=int(port), log_level="warning", timeout_graceful_shutdown=5)
