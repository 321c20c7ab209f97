"""Tells an exception of the program's signal handlers from a failure of ozaki's, which has a fallback.

The hook of `ozaki run` loads this file by its path, so it must import nothing of ozaki's.
"""

import traceback


def is_interruption(error: BaseException) -> bool:
    """Returns whether a signal's handler raised this error. The frames of its traceback must be uncleared.

    A handler is known by its arguments, among which is the very frame that it has interrupted.
    """
    for frame, _line in traceback.walk_tb(error.__traceback__):
        # Reading a frame's variables makes a copy of them, which would keep our scratch memory alive.
        if frame.f_globals.get("__name__", "").startswith("ozaki"):
            continue
        for value in frame.f_locals.values():
            arguments = value if type(value) is tuple else (value,)
            if frame.f_back and any(each is frame.f_back for each in arguments):
                return True
    return False
