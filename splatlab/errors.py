"""The error that users see."""


class SplatlabError(Exception):
    """A fault that the user can mend. The command line prints it without a traceback."""
