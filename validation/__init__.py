"""Checks every promise of `ozaki` against mpmath: `python -m validation`."""
