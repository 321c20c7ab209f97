"""The failure that is the user's to fix."""


class AppError(Exception):
    """Shown as one line, without a traceback."""
