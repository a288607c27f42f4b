"""`transformers serve` with limits on a request. `serve` runs this module, and so does each process that it spawns."""

import functools
import json
import os
from collections.abc import Callable
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from transformers.cli.serving import server

from .running import MOST_BYTES, MOST_NEW_TOKENS

# In a request, or in the generation_config that it holds.
_LENGTHS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "max_length")


def _longest_answer(body: bytes) -> float:
    """The most tokens that a request asks for. One that is malformed is left for the server to refuse."""
    try:
        request = json.loads(body)
        config = request.get("generation_config") or {}
        settings = (request, json.loads(config) if isinstance(config, str) else config)
        return max((float(part[name]) for part in settings for name in _LENGTHS if part.get(name)), default=0)
    except (ValueError, TypeError, AttributeError):
        return 0


class Limits:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self.app, self.most_bytes, self.most_tokens = app, int(os.environ[MOST_BYTES]), int(os.environ[MOST_NEW_TOKENS])

    async def _body(self, scope: Scope, receive: Receive) -> bytes | None:
        """None as soon as it is known to be too large."""
        if int(dict(scope["headers"]).get(b"content-length", 0)) > self.most_bytes:
            return None
        body = bytearray()
        while len(body) <= self.most_bytes:
            message = await receive()
            body += message.get("body", b"")
            if not message.get("more_body"):
                break
        return bytes(body) if len(body) <= self.most_bytes else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        if (body := await self._body(scope, receive)) is None:
            answer: ASGIApp = _refusal(413, f"A request may have {self.most_bytes} bytes; --max-request-mb sets that.")
        elif _longest_answer(body) > self.most_tokens:
            answer = _refusal(400, f"An answer may have {self.most_tokens} tokens; --max-new-tokens sets that.")
        else:
            answer = self.app
        unread = [{"type": "http.request", "body": body or b""}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        await answer(scope, receive_again, send)


def _refusal(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": {"message": message, "type": "invalid_request_error"}}, status)


def _with_limits(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    app = build(*args, **kwargs)
    app.add_middleware(Limits)
    return app


server.build_server = functools.partial(_with_limits, server.build_server)

if __name__ == "__main__":
    from transformers.cli.transformers import app

    app(prog_name="transformers")
