"""The GPU's stages, under the names that cpu/stages.py gives the twin's."""

from ozaki.cuda.decode import decode
from ozaki.cuda.encode import encode
from ozaki.cuda.measure import measure
from ozaki.cuda.multiply import can_halve, multiply
from ozaki.cuda.native import native
from ozaki.cuda.prove import prove
from ozaki.cuda.repair import repair

DEVICE = "cuda"

__all__ = ["DEVICE", "can_halve", "decode", "encode", "measure", "multiply", "native", "prove", "repair"]
