"""The log as a terminal shows it."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_LOGGERS = ("splatlab", "hydra._internal.core_plugins", "hydra_plugins")


class _Console(logging.Handler):
    """Writes above the progress bar. Notes go to stdout, warnings to stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        if any(type(handler) is logging.StreamHandler for handler in logging.root.handlers):
            return  # the user has turned on Hydra's logging, which prints the line itself
        is_note = record.levelno <= logging.INFO
        prefix, stream = ("", sys.stdout) if is_note else ("warning: ", sys.stderr)
        try:
            tqdm.write(prefix + record.getMessage(), stream)
            stream.flush()
        except (OSError, UnicodeError):
            pass  # a full disk or a closed pipe must not end a run


@contextmanager
def console_logging() -> Iterator[None]:
    """Within another such block, it does nothing."""
    loggers = [
        logger
        for logger in map(logging.getLogger, _LOGGERS)
        if not any(isinstance(handler, _Console) for handler in logger.handlers)
    ]
    handler = _Console()
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
            logger.setLevel(logging.NOTSET)


@contextmanager
def muted() -> Iterator[None]:
    """No notes, no warnings, and no progress bar while photos load."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
