import gc
import importlib
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from PIL import Image

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")

# Tests run in two processes. With two threads each they would spin on each other's cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Skip the tests that train, or that are marked slow.")


def pytest_collection_modifyitems(config, items):
    if config.option.quick:
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_collection_finish():
    """Keep the garbage collector from scanning the imported libraries again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="session")
def _save_time(request):
    """Build every matplotlib figure but render none, which would be a third of a tiny run, and skip disk flushes.

    Videos are encoded at a small size, and `bench` times one call and a small matrix. The test of the installed wheel
    runs in a process of its own, and looks at a rendered chart and a video of full size.
    """

    def skip(*_):
        pytest.skip("It trains, and --quick was given")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, **options: Image.new("L", (1, 1)).save(path))
        patch.setitem(importlib.import_module("dreamloom.report.page").TEMPLATES.filters, "svg", lambda chart: b"")
        patch.setattr("os.fsync", lambda descriptor: None)
        patch.setattr("dreamloom.report.pictures.PANEL_HEIGHT", 32)
        patch.setattr("dreamloom.agents.evaluation.speed.BLOCK_SECONDS", 0)
        patch.setattr("dreamloom.agents.evaluation.speed.MATMUL_SIDE", 64)
        if request.config.option.quick:
            patch.setattr("dreamloom.training.run_folder.Loop", skip)
        yield


@pytest.fixture(autouse=True, scope="session")
def _own_trust_records_and_caches(tmp_path_factory):
    os.environ.setdefault(
        "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "huggingface")
    )
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Overrides for a tiny image run: a random encoder, and squares in three colours."""
    from pictures import tiny_overrides

    return tiny_overrides(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    """The folder of a tiny random Llama."""
    from talking import write_model

    return write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
