"""FP64 matrix products on INT8 tensor cores, with a proved error bound on every entry."""

from ozaki.report import FallbackError, FallbackWarning, Report, record
from ozaki.settings import options

__version__ = "0.1.0"

__all__ = ["FallbackError", "FallbackWarning", "Report", "options", "record"]
