import gc
import os
import signal
import sys

import pytest
import torch

from splatlab.export import web_viewer
from tests.emulator import emulated

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
# Where .ci/run puts it. With this set, no test downloads it.
os.environ.setdefault(
    "SPLATLAB_WEB_VIEWER",
    f"{sys.prefix}/node/playcanvas-supersplat-viewer-{web_viewer.VERSION}.tgz",
)


def pytest_collection_modifyitems(items):
    """Long runs on the demo go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: not item.path.name.startswith("test_demo_"))


def pytest_collection_finish():
    """Or the garbage collector would keep visiting all that the test modules have imported."""
    gc.freeze()
    gc.set_threshold(50_000)  # configs are made of many objects that live briefly


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's cache."""
    os.environ["SPLATLAB_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def audible_signals():
    """A background job ignores Ctrl-C and `nohup` a hang-up, and children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    """A device on which `Kernel` launches work: the CPU through the emulator, then the GPU."""
    if request.param == "cuda":
        yield torch.device("cuda", torch.cuda.current_device())
        torch.cuda.synchronize()  # so that a fault fails this test and not the next
    else:
        with emulated() as device:
            yield device
