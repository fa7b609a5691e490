"""PlayCanvas's SuperSplat viewer, from its npm package: downloaded once, checked and cached."""

import base64
import hashlib
import io
import logging
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

from splatlab.errors import SplatlabError, require
from splatlab.files import cache_dir, write_file, writing

log = logging.getLogger(__name__)

VERSION = "1.44.0"
PACKAGE = f"@playcanvas/supersplat-viewer@{VERSION}"
# As `npm view @playcanvas/supersplat-viewer@VERSION dist.integrity` gives it.
_SHA512 = "Yfg2yl465pp8EZ6voTGu6JTas45TMRQqxAnVXdzi13lKqh/gSdxnDAliSk/p7w2pK/4s+pVpUZu7ysPiNVvrHg=="
_LOCAL_COPY = "SPLATLAB_WEB_VIEWER"
_REMEDY = f"run `npm pack {PACKAGE}` on another machine, and set {_LOCAL_COPY} to that file's path."


class WebViewer(NamedTuple):
    script: str  # a module that defines `createViewer`
    style: str
    licences: str


def load_web_viewer() -> WebViewer:
    with tarfile.open(fileobj=io.BytesIO(_package())) as archive:

        def text(name: str) -> str:
            file = archive.extractfile(f"package/{name}")
            assert file is not None
            return file.read().decode()

        script = text("public/index.js").rpartition("//# sourceMappingURL")[0]
        licences = text("LICENSE") + "\n" + text("THIRD_PARTY_NOTICES.md")
        return WebViewer(script, text("public/index.css"), licences)


def _package() -> bytes:
    if local := os.environ.get(_LOCAL_COPY):
        path = Path(local).expanduser()
        require(path.is_file(), f"{_LOCAL_COPY}={local} is not a file. To get it, {_REMEDY}")
        content = path.read_bytes()
        require(_is_intact(content), f"{_LOCAL_COPY}={local} is not a whole copy of {PACKAGE}.")
        return content
    with writing(Path("splatlab's cache")):
        cached = cache_dir("web_viewer") / f"supersplat-viewer-{VERSION}.tgz"
    if cached.is_file() and _is_intact(content := cached.read_bytes()):
        return content
    content = _download()
    write_file(cached, content)
    return content


def _download() -> bytes:
    """Through npm, which knows the user's mirror, proxy and certificates."""
    if not (npm := shutil.which("npm")):
        raise SplatlabError(
            f"--format html needs npm once, to download its viewer. Install Node.js, or {_REMEDY}"
        )
    log.info("Downloading the page's viewer with npm, once (4 MB): %s", PACKAGE)
    with tempfile.TemporaryDirectory() as folder:
        command = [npm, "pack", "--loglevel=error", "--no-update-notifier", PACKAGE]
        result = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
        reason = result.stderr.strip().partition("\n")[0]
        require(
            result.returncode == 0,
            f"--format html could not download its viewer ({reason}). Try again, or {_REMEDY}",
        )
        content = next(Path(folder).glob("*.tgz")).read_bytes()
    require(_is_intact(content), f"{PACKAGE} has the wrong checksum. Try again, or {_REMEDY}")
    return content


def _is_intact(content: bytes) -> bool:
    return hashlib.sha512(content).digest() == base64.b64decode(_SHA512)
