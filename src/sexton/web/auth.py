"""Lets in only whoever has the token, from the page itself.

Other users of a login node can reach the port, and any site can make a browser send to it. The
token is never put in a cookie, which a browser would also give to their servers on this host.
"""

import re
from hmac import compare_digest

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# With any port, as an SSH tunnel may have another.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class TokenGuard:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    def _refusal(self, request: Request) -> PlainTextResponse | None:
        host = request.headers.get("host", "").lower()
        if not _OWN_HOST.fullmatch(host):
            return PlainTextResponse("This page is served only as 127.0.0.1 or localhost.\n", 403)
        if request.headers.get("origin", f"http://{host}") != f"http://{host}":
            return PlainTextResponse("Other sites may not use this page.\n", 403)
        if request.scope["path"].startswith("/static/"):  # the same for everybody
            return None
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        offered = (bearer, request.query_params.get("token", ""))
        if any(compare_digest(each.encode(errors="replace"), self._token) for each in offered):
            return None
        why = "The token is missing or wrong. Open the address that `sexton web` printed.\n"
        return PlainTextResponse(why, 401, {"WWW-Authenticate": "Bearer"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        if scope["type"] == "http":
            await (self._refusal(Request(scope)) or self._app)(scope, receive, with_headers)
