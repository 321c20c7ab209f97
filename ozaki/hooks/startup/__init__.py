"""Holds the Python hook of `ozaki run`, for calls that the preloaded library cannot see or sees too late.

This folder goes on `PYTHONPATH`, so its files run in every Python that a run starts. They must import nothing
that Python has not imported already, and least of all ozaki.
"""
