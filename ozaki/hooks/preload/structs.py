"""Defines the structs and enumerations that C and Python share. generator.py declares them in C."""

import ctypes
import enum

from ozaki.hooks.preload.routines import FLAGS, INTEGERS, ROUTINES, SIZES, TYPES, WORKSPACE_LENGTHS
from ozaki.planning.rows import SLAB

WHY_BYTES = 144
LANES = 16  # The rows for calls of any shape come in so many copies, among which the threads spread.
SHAPES = 8192  # The ledger has so many rows for calls of one shape.
SAMPLES = 128  # A dry run takes at most so many samples of the data.
SAMPLE_ROWS, SAMPLE_COLUMNS = 16, 2048  # A sample has so many rows of each factor, of up to this length.
SAMPLED_SLAB = SLAB  # The rows come in pairs, each from so many rows whose zeros the kernels skip together.
SAMPLE_BYTES = 2 * SAMPLE_ROWS * SAMPLE_COLUMNS * 16
NOT_ARRIVED = 0x7FF5A3C1  # As the upper half of a double or as a float, this is an unusual NaN.
MOST_OPERANDS = max(len(routine.operands) for routine in ROUTINES.values())


class Outcome(enum.IntEnum):
    """Says what became of a call. Values before NATIVE mean that it went on to the original routine."""

    SMALL = 0
    EMPTY = enum.auto()
    DECLINED = enum.auto()
    DRY_RUN = enum.auto()
    NOT_UNDERSTOOD = enum.auto()
    UNSAFE = enum.auto()
    FAILED = enum.auto()
    NATIVE = enum.auto()
    OZAKI2 = enum.auto()
    OZAKI1 = enum.auto()


class Scope(enum.IntEnum):
    """Says for which calls a refusal holds, so that the C side need not ask again."""

    THIS_CALL, THIS_SHAPE, EVERY_CALL = range(3)


class Phase(enum.IntEnum):
    """Names the three messages that the helper gets for one call. It answers the first two."""

    ASK, RUN, DONE = range(3)


class Element(enum.IntEnum):
    """Says what an operand holds: numbers of the routine's type, real numbers, pivots, or LAPACK's `info`."""

    SCALAR, REAL, INTEGER, STATUS = range(4)


def _fields(kind: type, *names: str) -> list[tuple[str, type]]:
    """Returns ctypes fields of one type. Each string may hold several names, with spaces between them."""
    return [(name, kind) for name in " ".join(names).split()]


class Operand(ctypes.Structure):
    """Describes one array of a call. Its leading dimension and its stride count entries.

    `type` is CUDA's code for the entries, or cuBLASLt's description of the layout.
    """

    _fields_ = (
        *_fields(ctypes.c_int64, "address leading stride type rows columns"),
        *_fields(ctypes.c_int8, "row_major part element"),
        *_fields(ctypes.c_bool, "is_given is_read is_written"),
    )


class Request(ctypes.Structure):
    """Holds the part of a caught call that Python sees, and the fields for Python's answer.

    An entry point stores its arguments here as they came, and arguments.c replaces them by their values.
    """

    _fields_ = (
        *_fields(
            ctypes.c_int64, *FLAGS, *SIZES, *INTEGERS, *WORKSPACE_LENGTHS.values(), "batch alpha beta stream"
        ),
        ("operands", Operand * MOST_OPERANDS),
        ("work", ctypes.c_uint64),  # This counts real multiply-adds.
        # The helper's shared memory must hold `bytes`, and the program has `mapped` so much of it.
        *_fields(ctypes.c_int64, "bytes mapped"),
        # `device` holds the operands, or is -1. Host operands may go to the program's `current_gpu`.
        *_fields(ctypes.c_int8, "routine type width device current_gpu phase"),
        *_fields(ctypes.c_bool, "listed scalars_on_device has_no_status forced has_no_original"),
        ("is_new_shape", ctypes.c_bool),  # This is false once a device call of this shape has been taken.
        ("stays_on_host", ctypes.c_bool),  # A real run would not move it to a GPU, as with JAX's own calls.
        # The rest is the answer. `pool` has the GPU's scratch memory.
        ("ran_on_gpu", ctypes.c_bool),
        *_fields(ctypes.c_int8, "outcome refused status"),
        *_fields(ctypes.c_int64, "native_entries pool"),
        # These are the library's estimated time, the wait for the compiler, and two estimated savings:
        # that of the call's products, and what "normwise" would add. All are in nanoseconds.
        *_fields(ctypes.c_int64, "native_nanoseconds compile_nanoseconds modelled_saving normwise_saving"),
        ("ready_at", ctypes.c_int64),  # If ozaki had to start for this call, it was done at this moment.
        ("start_nanoseconds", ctypes.c_int64),  # That start took so long.
        ("why", ctypes.c_char * WHY_BYTES),
    )


class Row(ctypes.Structure):
    """Holds the counts of one routine, shape and outcome. A row for calls of any shape has sizes of 0."""

    _fields_ = (
        *_fields(ctypes.c_int64, "key calls"),
        # The first call's time is kept apart, since it may include the loading of a library's kernels.
        *_fields(ctypes.c_int64, "first_nanoseconds later_nanoseconds"),
        *_fields(ctypes.c_uint64, "work work_carries"),  # These count real multiply-adds.
        # If the calls were passed on, this counts those of the products that were emulated inside them.
        ("inner_work", ctypes.c_uint64),
        # These are the parts of those times that went to the compiler and to ozaki's own start.
        *_fields(ctypes.c_int64, "compile_nanoseconds start_nanoseconds"),
        # Calls that were taken have the library's estimated time. Those that were passed on have what the
        # products inside them saved, less the time for examining them.
        *_fields(ctypes.c_int64, "native_nanoseconds saving_in_passing"),
        *_fields(ctypes.c_int64, "native_entries normwise_saving"),
        ("next_sample", ctypes.c_int64),  # A dry run samples the data again when there are so many calls.
        ("name", ctypes.c_char * 8),
        *_fields(ctypes.c_int8, "routine type outcome"),
        *_fields(ctypes.c_bool, "on_host stays_on_host ran_on_gpu rounded"),
        *_fields(ctypes.c_int64, "m n k batch"),
        ("why", ctypes.c_char * WHY_BYTES),
    )

    @property
    def seconds(self) -> float:
        """Returns the calls' time, apart from compiling and ozaki's start."""
        apart = self.compile_nanoseconds + self.start_nanoseconds
        return max(self.first_nanoseconds + self.later_nanoseconds - apart, 0) / 1e9

    @property
    def usual_seconds(self) -> float:
        """Returns the mean time of a call, without the first if there are others and it was slower."""
        mean = self.seconds / self.calls
        return min(self.later_nanoseconds / 1e9 / (self.calls - 1), mean) if self.calls > 1 else mean

    @property
    def multiply_adds(self) -> int:
        """Returns the calls' real multiply-adds, which may overflow one 64-bit word."""
        return self.work + (self.work_carries << 64)

    @property
    def emulated_multiply_adds(self) -> int:
        """Returns how many of an emulated row's multiply-adds were ozaki's and not the original routine's."""
        return min(self.inner_work, self.multiply_adds) or self.multiply_adds

    @property
    def table_key(self) -> tuple[object, ...]:
        """Returns a key that is equal for the rows that the closing table shows as one line."""
        method, shape = max(self.outcome, Outcome.NATIVE), (self.m, self.n, self.k, self.batch)
        return self.name, method, self.ran_on_gpu, self.rounded, shape, bool(self.inner_work)


class Sample(ctypes.Structure):
    """Describes a dry run's sample: the key of its row, its call's number in that row, and its length.

    Its values are SAMPLE_ROWS rows of each factor. Their last 32 bits are NOT_ARRIVED until all are there.
    """

    _fields_ = _fields(ctypes.c_int64, "key call columns")


class Ledger(ctypes.Structure):
    """Holds the counts of a whole run.

    `started` and `ended` count processes. `lifetimes` sums their ends less their starts, in microseconds.
    """

    _fields_ = (
        *_fields(ctypes.c_int64, "shapes started ended lifetimes samples_taken"),
        ("sampled_work", ctypes.c_uint64),  # This sums the work of the calls that are large enough to sample.
        ("unused", ctypes.c_int64 * 26),
        # Threads would slow one another's tiny calls if they all counted them in one row, so there are lanes.
        ("of_any_shape", Row * (LANES * len(ROUTINES) * len(TYPES) * 2)),
        ("by_shape", Row * SHAPES),
        ("samples", Sample * SAMPLES),
    )


# In a dry run, the samples' values follow the ledger in its file. No two of them share a page.
SAMPLES_START = -(-ctypes.sizeof(Ledger) // SAMPLE_BYTES) * SAMPLE_BYTES


def fitted(why: str) -> bytes:
    """Returns a reason as bytes, cut to fit the `why` field of a request or a row."""
    return why.encode(errors="replace")[: WHY_BYTES - 1]
