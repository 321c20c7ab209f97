"""Tells an exception of the program's signal handlers from a failure of ozaki's, which has a fallback.

The hook of `ozaki run` loads this file by its path, so it must import nothing of ozaki's.
"""

import traceback


def is_interruption(error: BaseException) -> bool:
    """Returns whether a signal's handler raised this error. Call it before `traceback.clear_frames`.

    Python passes a handler the frame that it interrupts. So a handler's frame is one that holds its own
    caller's frame, either in a variable or in a tuple of `*arguments`.
    """
    for frame, _line in traceback.walk_tb(error.__traceback__):
        # Our own frames are skipped: `f_locals` copies the variables, which would keep scratch memory alive.
        if frame.f_globals.get("__name__", "").startswith("ozaki"):
            continue
        for value in frame.f_locals.values():
            arguments = value if type(value) is tuple else (value,)
            if frame.f_back and any(each is frame.f_back for each in arguments):
                return True
    return False
