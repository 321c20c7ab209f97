"""The twin's stages, under the names that cuda/stages.py gives the GPU's."""

from ozaki.cpu.decode import decode
from ozaki.cpu.encode import encode
from ozaki.cpu.measure import measure
from ozaki.cpu.multiply import can_halve, multiply
from ozaki.cpu.native import native
from ozaki.cpu.prove import prove
from ozaki.cpu.repair import repair

DEVICE = "cpu"

__all__ = ["DEVICE", "can_halve", "decode", "encode", "measure", "multiply", "native", "prove", "repair"]
