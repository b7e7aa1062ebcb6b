"""The server of `dreamloom play`."""

import contextlib
import errno
import functools
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import uvicorn

from dreamloom.agents.run import AgentRun
from dreamloom.core.errors import UserError
from dreamloom.images.run import ImageRun
from dreamloom.report.progress import showing
from dreamloom.studio.access import Access
from dreamloom.studio.app import Studio
from dreamloom.studio.demonstrations import Demonstrations
from dreamloom.studio.generator import GeneratorSession
from dreamloom.studio.messages import MAX_MESSAGE_BYTES, Session
from dreamloom.studio.player import Player
from dreamloom.training.run import Run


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


@contextlib.contextmanager
def server_for(
    run: Run, access: Access, max_players: int, demonstrations: Path | None = None
) -> Iterator[uvicorn.Server]:
    new_session: Callable[[], Session]
    if isinstance(run, AgentRun):
        new_session = functools.partial(Player, run, Demonstrations(run.ctx, demonstrations))
    elif isinstance(run, ImageRun):
        new_session = functools.partial(GeneratorSession, run)
    else:
        raise UserError(f"A language agent has nothing to play in. Ask it with: dreamloom sample {run.path} --text …")
    data = run.config.dataset.data_dir
    about = {"subject": Path(data).name if data else run.config.env.id, "recipe": run.config.recipe}
    with ThreadPoolExecutor(1) as worker:
        worker.submit(torch.no_grad()(lambda: new_session().greet())).result()  # Fail early on an unplayable run.
        with contextlib.closing(Studio(about, new_session, worker, max_players)) as studio:
            yield uvicorn.Server(
                uvicorn.Config(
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
            )
