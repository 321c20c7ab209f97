"""Holds the library that `ozaki run` puts in `LD_PRELOAD`, and the Python that serves the calls it catches.

routines.py is the table from which both sides are generated, and c/call.h describes the flow of a call.
"""
