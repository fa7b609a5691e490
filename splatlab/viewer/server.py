"""A viser server that listens where it is told to, and talks to nobody else."""

import io
import ipaddress
import logging
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TYPE_CHECKING

from splatlab.errors import SplatlabError, require

if TYPE_CHECKING:
    from viser import ViserServer

log = logging.getLogger(__name__)

DEFAULT_PORT = 8080


@contextmanager
def listening(host: str, port: int | None) -> Iterator["ViserServer"]:
    """Without a `port`, the default one if it is free. Port 0 is any free one."""
    server_class = _server_class()
    # viser would try a thousand other ports, and then hang.
    address, port = _free_address(host, port)
    with redirect_stdout(io.StringIO()):  # its banner
        server = server_class(address, port, label="splatlab", verbose=False)
    try:
        server.gui.configure_theme(dark_mode=True, show_logo=False, show_share_button=False)
        server.gui.main_panel.dock_right()
        if not ipaddress.ip_address(address).is_loopback:
            log.warning("The viewer has no login: all who can reach %s can use it.", address)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Queued .* closed connection")  # a tab has gone
            yield server
    finally:
        with redirect_stdout(io.StringIO()):
            server.stop()


def url_of(server: "ViserServer") -> str:
    address = ipaddress.ip_address(server.get_host())
    name = f"[{address}]" if address.version == 6 else str(address)
    return f"http://{socket.gethostname() if address.is_unspecified else name}:{server.get_port()}"


def _server_class() -> type["ViserServer"]:
    try:
        import viser
    except ImportError as error:
        raise SplatlabError(
            f'The viewer needs viser ({error}). In a clone of splatlab: pip install ".[viewer]"'
        ) from error

    class UnsharedServer(viser.ViserServer):
        def request_share_url(self, verbose: bool = True) -> None:
            """With its button hidden, a page could still ask for a tunnel to a public relay."""

    return UnsharedServer


def _free_address(host: str, port: int | None) -> tuple[str, int]:
    if port is None:
        with suppress(SplatlabError):
            return _free_address(host, DEFAULT_PORT)
        return _free_address(host, 0)
    require(0 <= port < 2**16, f"The viewer's port must be from 0 to 65535, not {port}.")
    require(host != "", "The viewer's host is empty. Leave it out to listen on this machine alone.")
    try:
        # IPv4 first: that is where `ssh -L` and most browsers look for localhost.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        with socket.create_server(address, family=family) as trial:
            return trial.getsockname()[:2]
    except (OSError, UnicodeError) as error:
        cause = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise SplatlabError(
            f"The viewer cannot listen on {host}, port {port}: {cause}. Name another host or port."
        ) from error
