"""The ASGI application, and the server that runs it."""

import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from gradwood.auto.model.model import Model, contents_of
from gradwood.runtime.errors import GradwoodError, Option, import_extra
from gradwood.serving import openapi
from gradwood.serving.requests import MAX_BYTES, PARAMETERS, Refusal, Service

if not TYPE_CHECKING:
    for module in "starlette", "uvicorn":
        import_extra(module, "serve", "Serving a model")

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

_INLINE_BYTES = 2000  # so few rows are scored sooner than a thread would wake
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}


def make_app(model: Model) -> Starlette:
    service = Service(contents_of(model))
    description = openapi.describe(str(model), service.columns)
    page = openapi.page(description)

    def poster(path: str) -> Callable[[Request], Any]:
        async def post(request: Request) -> Response:
            try:
                arguments = path, request.query_params, await _body(request)
                if path == "/predict" and len(arguments[-1]) < _INLINE_BYTES:
                    return _json(service.answer(*arguments))
                return _json(await run_in_threadpool(service.answer, *arguments))
            except Refusal as refusal:
                return _json({"detail": refusal.detail}, refusal.status)

        return post

    def getter(make: Callable[[], Response]) -> Callable[[Request], Any]:
        async def get(_: Request) -> Response:
            return make()

        return get

    return Starlette(
        routes=[
            *(Route(path, poster(path), methods=["POST"]) for path in PARAMETERS),
            Route("/health", getter(lambda: _json({"status": "ok"}))),
            Route("/openapi.json", getter(lambda: _json(description))),
            *(
                Route(it, getter(lambda: HTMLResponse(page, headers=_PAGE_HEADERS)))
                for it in ("/", "/docs")
            ),
        ]
    )


async def _body(request: Request) -> bytes:
    too_large = Refusal(413, f"A request takes up to {MAX_BYTES:,} bytes. Send several.", "body")
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BYTES:
                raise too_large
    except ClientDisconnect:
        raise Refusal(400, "The body was cut short.", "body") from None
    return bytes(body)


def _json(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def serve(model: Model, host: str, port: int, announce: Callable[[str], None]) -> None:
    """Answer until interrupted. `announce` gets the address, once requests can be made."""
    app, family = make_app(model), socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = f"Can't listen on {host} at port {port}: {error.strerror}. Choose another "
        raise GradwoodError(cause, Option("port"), " or ", Option("host"), ".") from error
    with listener:
        # Connections inherit this. Without it, each answer would wait 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        announce(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off")).run([listener])
