"""Installs the hook, leaves no trace of this folder, and then runs any `sitecustomize` of the user's own."""

import os
import sys

if __name__ == "sitecustomize":
    folder = os.path.dirname(__file__)
    if sys.hexversion >= 0x03090000:  # An older Python cannot read the hook, and does without it.
        for name in "ozaki_offers", "ozaki_jax_hook":
            __import__(name).install(__import__("ozaki_import_watch").ImportWatch)
            del sys.modules[name]
        del sys.modules["ozaki_import_watch"]
    sys.path[:] = [each for each in sys.path if each != folder]
    sys.path_importer_cache.pop(folder, None)
    ours = sys.modules.pop("sitecustomize")  # Otherwise the import below would find this module again.
    __import__("sitecustomize")  # If there is none, Python ignores the error as it would have without us.
