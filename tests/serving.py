"""A server for a run on a free loopback port, and clients and a browser for it."""

import contextlib
import json
import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
from websockets.sync.client import connect

from dreamloom.studio.access import Access
from dreamloom.studio.serve import listen, server_for, session_factory

HOSTILE = '<img src=x onerror="window.hacked=1"><b>bold</b>'


@contextlib.contextmanager
def serving(run, token=None, players=8, demonstrations=None):
    with listen("127.0.0.1", 0) as listener, server_for(run, Access(token=token), players, demonstrations) as server:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        while not server.started and thread.is_alive():
            time.sleep(0.01)
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def client(address, query="", **options):
    """Gives the socket, with `hello`, the first `view` and `ask`."""
    with connect(f"ws://{address}/socket{query}", proxy=None, max_size=None, **options) as socket:

        def ask(kind, **values):
            socket.send(json.dumps({"type": kind, **values}))
            return json.loads(socket.recv(60))

        socket.hello, socket.ask = json.loads(socket.recv(60)), ask
        socket.view = json.loads(socket.recv(60)) if socket.hello["kind"] == "world" else None
        yield socket


def session(run, demonstrations=None):
    """Return `ask` for a player without a server, with its `game`. Errors are raised."""
    player = session_factory(run, demonstrations)()

    @torch.no_grad()
    def ask(kind, **values):
        reply = player.answer(json.dumps({"type": kind, **values}))
        return json.loads(json.dumps(reply, allow_nan=False))

    ask.game = player.game
    return ask


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    path = os.environ.get("DREAMLOOM_TEST_BROWSER") or next(filter(None, map(shutil.which, names)), None)
    with sync_playwright() as playwright:
        if not (path or Path(playwright.chromium.executable_path).exists()):
            pytest.skip("There is no Chromium on PATH, and DREAMLOOM_TEST_BROWSER names none")
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
        yield browser
        browser.close()
