"""The error that users see."""


class SplatlabError(Exception):
    """A fault that the user can mend. The command line prints it without a traceback."""


class Stopped(BaseException):
    """A signal ended the run. Like `KeyboardInterrupt`, it also ends a sweep."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def require(condition: bool, message: str) -> None:
    if not condition:
        raise SplatlabError(message)
