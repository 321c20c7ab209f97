"""Importing this module registers ozaki's operator with PyTorch.

A process needs that before it loads a program from `torch.export.save`. Other uses register it automatically.
"""

import ozaki.api.frameworks.torch_operator  # noqa: F401
