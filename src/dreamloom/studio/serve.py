"""The server of `dreamloom play`: the page's files, and a socket for each player."""

import asyncio
import contextlib
import errno
import functools
import json
import logging
import secrets
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from dreamloom.agents.run import AgentRun
from dreamloom.core.errors import UserError
from dreamloom.images.run import ImageRun
from dreamloom.report.progress import showing
from dreamloom.studio.access import Access
from dreamloom.studio.demonstrations import Demonstrations
from dreamloom.studio.generator import GeneratorSession
from dreamloom.studio.messages import Reply, Session
from dreamloom.studio.player import Player
from dreamloom.studio.real_env import RewindableEnv
from dreamloom.studio.recordings import stored_recordings
from dreamloom.training.run import Run

logger = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 16_384
STATIC = Path(__file__).parent / "static"
FILES = {path.name: path for path in (*STATIC.iterdir(), STATIC.parents[1] / "report" / "templates" / "theme.css")}
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
FULL, REPLACED = 1013, 4000  # WebSocket close codes


def serve(
    open_run: Callable[[], Run], access: Access, port: int, max_players: int, demonstrations: Path | None = None
) -> None:
    """Serve until Ctrl-C."""
    with (
        listen(access.host, port) as listener,
        showing(),
        server_for(open_run(), access, max_players, demonstrations) as server,
    ):
        print(f"Open {access.address(listener.getsockname()[1])} in a browser. Ctrl-C stops.", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            server.run([listener])


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"Port {port} is in use. Give --port another, or 0 for any free one.") from None
        raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Nagle's algorithm would add up to 40 ms.
    return listener


def session_factory(run: Run, demonstrations: Path | None) -> Callable[[], Session]:
    if isinstance(run, AgentRun):
        saved = Demonstrations(run.ctx, demonstrations)
        shared = RewindableEnv(run.ctx) if run.ctx.has_one_copy else None
        return functools.partial(Player, run.simulator, stored_recordings(run.simulator), saved, shared)
    if isinstance(run, ImageRun):
        return functools.partial(GeneratorSession, run)
    raise UserError(f"A language agent has nothing to play in. Ask it with: dreamloom sample {run.path} --text …")


@contextlib.contextmanager
def server_for(
    run: Run, access: Access, max_players: int, demonstrations: Path | None = None
) -> Iterator[uvicorn.Server]:
    new_session = session_factory(run, demonstrations)
    data = run.config.dataset.data_dir
    about = {"subject": Path(data).name if data else run.config.env.id, "recipe": run.config.recipe}
    with ThreadPoolExecutor(1) as worker, contextlib.closing(Studio(about, new_session, worker, max_players)) as studio:
        worker.submit(torch.no_grad()(lambda: new_session().greet())).result()  # Fail early on an unplayable run.
        config = uvicorn.Config(
            access.guard(studio.app),
            interface="asgi3",
            lifespan="off",
            ws="websockets-sansio",
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            limit_concurrency=64 + 8 * max_players,
            proxy_headers=False,
            log_config=None,
            log_level="critical",
            timeout_graceful_shutdown=2,
        )
        yield uvicorn.Server(config)


@dataclass
class Seat:
    """A player's place on the server, which outlasts a connection."""

    socket: WebSocket | None = None
    session: Session | None = None


class Studio:
    """Connects sockets to sessions. A disconnected session is kept until a new player needs its seat.

    All model calls run in `worker`, which must be one thread: players share the models, and an environment that
    renders with OpenGL must stay on the thread that made it.
    """

    def __init__(self, about: Reply, new_session: Callable[[], Session], worker: Executor, max_players: int) -> None:
        self.about, self.new_session, self.worker, self.max_players = about, new_session, worker, max_players
        self.seats: dict[str, Seat] = {}
        routes = [Route("/", _file), Route("/{name}", _file), WebSocketRoute("/socket", self._connect)]
        self.app = Starlette(routes=routes)
        self.app.router.redirect_slashes = False

    def close(self) -> None:
        for seat in self.seats.values():
            if seat.session:
                self.worker.submit(seat.session.close)

    async def _in_worker(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self.worker.submit(torch.no_grad()(function), *arguments))

    async def _connect(self, socket: WebSocket) -> None:
        await socket.accept()
        key = socket.query_params.get("seat", "")
        if key not in self.seats and not (key := self._new_seat()):
            await socket.close(FULL, f"All {self.max_players} places are taken.")
            return
        seat = self.seats[key] = self.seats.pop(key)  # Keep the seats in order of last use.
        earlier, seat.socket = seat.socket, socket
        try:
            if earlier:
                with contextlib.suppress(RuntimeError, WebSocketDisconnect):
                    await earlier.close(REPLACED)
            session = seat.session = seat.session or await self._in_worker(self.new_session)
            hello, *rest = await self._in_worker(session.greet)
            for reply in (hello | self.about | {"seat": key}, *rest):
                await socket.send_text(json.dumps(reply))
            while (received := await socket.receive())["type"] == "websocket.receive" and seat.socket is socket:
                await socket.send_text(await self._in_worker(_answer, session, received.get("text") or ""))
        except (WebSocketDisconnect, RuntimeError):  # Starlette raises RuntimeError on a closed socket.
            logger.debug("A connection ended", exc_info=True)
        finally:
            if seat.socket is socket:
                seat.socket = None

    def _new_seat(self) -> str:
        """Return the key of a new seat, or "" if all are connected."""
        if len(self.seats) >= self.max_players:
            vacant = next((key for key, seat in self.seats.items() if seat.socket is None), None)
            if vacant is None:
                return ""
            if session := self.seats.pop(vacant).session:
                self.worker.submit(session.close)
        key = secrets.token_urlsafe(16)
        self.seats[key] = Seat()
        return key


def _answer(session: Session, text: str) -> str:
    """Return the one reply to a message. An exception becomes an error reply."""
    try:
        return json.dumps(session.answer(text), allow_nan=False)
    except UserError as error:
        return json.dumps({"type": "error", "message": str(error)})
    except Exception:  # A user's own environment or model may raise anything.
        logger.exception("A player's request failed")
        return json.dumps({"type": "error", "message": "That failed. The terminal of 'dreamloom play' says why."})


async def _file(request: Request) -> Response:
    """Serve a file from a fixed list, so that no requested path reaches the disk."""
    path = FILES.get(request.path_params.get("name", "index.html"))
    if path is None or path.suffix not in TYPES:
        return Response("There is no such page.", 404, HEADERS, "text/plain")
    return Response(path.read_bytes(), 200, HEADERS, TYPES[path.suffix])
