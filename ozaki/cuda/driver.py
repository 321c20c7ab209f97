"""Loads kernels and launches them: a program's from arguments packed beforehand, a solver's at once."""

import functools
import operator
import struct
from array import array
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from cupy.cuda import driver

from ozaki.core.cache import cached
from ozaki.core.context import Frame, KernelError
from ozaki.core.matrix import Matrix
from ozaki.core.stack import Address
from ozaki.core.steps import SELECTION
from ozaki.cuda import availability, binaries, compiler, libcuda, structs
from ozaki.cuda.context import out_of_memory_as_such
from ozaki.cuda.launches import SHARED_BYTES, STARTING_EARLY, Launch
from ozaki.cuda.mailbox import MailedLetter
from ozaki.cuda.variants import Variant
from ozaki.planning.dispatch import Card

_MAX_DYNAMIC_SHARED_SIZE, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 8, 14  # These are CUfunction_attributes.
_COOPERATIVE_LAUNCH_TOO_LARGE = 720
_STREAM = Address("stream")  # Each run fills in its stream as it does an address.

launch_configured = libcuda.launch  # The benchmarks time each stage of a product here.
kernel_names: dict[int, str] = {}
_matrix_words = operator.attrgetter(*structs.MATRIX)


class TooManyBlocks(RuntimeError):
    """The stream has too few multiprocessors for a cooperative launch, as in a green context. Nothing ran."""


@functools.cache
def _module(variant: Variant, device: int, architecture: str) -> int | str:
    """Returns the loaded module, which is never unloaded, or why it cannot be compiled or loaded."""
    try:
        binary = binaries.machine_code(variant, architecture)
        with out_of_memory_as_such():
            return driver.moduleLoadData(binary)
    except KernelError as error:
        return str(error)
    except driver.CUDADriverError as error:
        return "the driver cannot load what NVRTC {}.{} made: {}".format(*compiler.nvrtc_version(), error)


class _Loaded(NamedTuple):
    kernel: int
    shared_bytes: int


def _load_kernel(variant: Variant, name: str, device: int, shared_bytes: int) -> _Loaded:
    """Returns a kernel that is ready to launch on this GPU."""
    module = _module(variant, device, availability.card(device).architecture)
    if isinstance(module, str):
        raise KernelError(module)
    with out_of_memory_as_such():
        kernel = driver.moduleGetFunction(module, name)
    shared_bytes = shared_bytes or SHARED_BYTES.get(variant.source, 0)
    if shared_bytes:
        driver.funcSetAttribute(kernel, _MAX_DYNAMIC_SHARED_SIZE, shared_bytes)
    kernel_names[kernel] = name
    return _Loaded(kernel, shared_bytes)


def load(launch: Launch, card: Card) -> _Loaded:
    """Returns the launch's kernel on this card, or raises `KernelError` if it cannot be compiled."""
    return cached(_load_kernel, launch.variant, launch.kernel, card.number, launch.shared_bytes)


def load_together(launches: Iterable[Launch], card: Card) -> None:
    """Does `load` for all these launches, with their kernels compiled at the same time."""
    launches = list(launches)
    binaries.obtain((launch.variant for launch in launches), card.architecture)
    for launch in launches:
        load(launch, card)


def launch_now(launch: Launch, card: Card, stream: int, last_word: int | None = None) -> None:
    """Launches a kernel whose argument is not packed beforehand. A `last_word` replaces its last field."""
    words = array("q", [0, *words_of(launch.argument)])
    if last_word is not None:
        words[-1] = last_word
    launcher(launch, *load(launch, card), words, stream)()


def words_of(fields: Iterable[int | Matrix | bytes]) -> list[int]:
    """Returns the 64-bit words that these fields of a solver kernel's argument take."""
    words: list[int] = []
    for field in fields:
        if isinstance(field, Matrix):
            words += _matrix_words(field)
        elif isinstance(field, bytes):
            words += memoryview(field).cast("q")
        else:
            words.append(field)
    return words


def launcher(
    launch: Launch, kernel: int, shared_bytes: int, words: "array[int]", stream: int
) -> Callable[[], None]:
    """Returns a function that launches a loaded kernel with whatever argument is then in `words`.

    `words` has one spare word, and then the argument. The caller must keep it.
    """
    start = words.buffer_info()[0]
    words[0] = start + 8  # The driver takes a list of pointers to arguments.
    if launch.cooperative:
        return functools.partial(_launch_cooperatively, launch, kernel, stream, start)
    grid = launch.blocks, 1, 1, launch.threads, 1, 1
    return functools.partial(driver.launchKernel, kernel, *grid, shared_bytes, stream, start, 0)


def _launch_cooperatively(launch: Launch, kernel: int, stream: int, arguments: int) -> None:
    """Launches a kernel whose blocks all run at once, or raises `TooManyBlocks`."""
    if launch.prefers_cluster and _launch_as_cluster(
        kernel, launch.blocks, launch.threads, stream, arguments
    ):
        return
    try:
        driver.launchCooperativeKernel(
            kernel, launch.blocks, 1, 1, launch.threads, 1, 1, 0, stream, arguments
        )
    except driver.CUDADriverError as error:
        raise (TooManyBlocks() if error.status == _COOPERATIVE_LAUNCH_TOO_LARGE else error) from None


def _launch_as_cluster(kernel: int, blocks: int, threads: int, stream: int, arguments: int) -> bool:
    """Launches all the blocks as one cluster. Returns False, with nothing run, if the driver refuses that."""
    configuration = cached(_cluster_configuration, kernel, blocks, threads, stream)
    return not libcuda.try_launch(kernel, configuration.address, arguments)


def _cluster_configuration(kernel: int, blocks: int, threads: int, stream: int) -> libcuda.OneCluster:
    """Returns a kernel's grid of one cluster, and allows the kernel a cluster of more than 8 blocks."""
    driver.funcSetAttribute(kernel, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
    return libcuda.OneCluster(blocks, threads, stream)


class Launches:
    """A program's consecutive launches. Their arguments lie packed, but for the words that each run fills."""

    def __init__(self, launches: Iterable[Launch], card: Card) -> None:
        self.device = card.number
        self.words = array("q")
        self.pointers: list[tuple[int, str, int]] = []  # Each is a word's index, and a name and offset.
        self.scalars: list[int] = []  # These are the bytes at which alpha and beta go.
        launches = list(launches)
        arguments = []
        for launch in launches:
            arguments.append(start := 8 * len(self.words))
            self._pack([Address("arguments", start + 8), launch.argument])
        # This says whether one of the kernels selects the precision, and the host will wait for that.
        self.selects = any(name == structs.MAILBOX.name for _, name, _ in self.pointers)

        # Such launches are never captured in a graph, in which older drivers cannot start a kernel early.
        may_overlap = self.selects and card.capability >= (9, 0)
        self.kernels: list[tuple[int, int, int]] = []  # Each has the bytes at which its two structs start.
        for launch, argument in zip(launches, arguments, strict=True):
            kernel, shared_bytes = load(launch, card)
            early = may_overlap and bool(self.kernels) and launch.kernel in STARTING_EARLY
            self.kernels.append((kernel, 8 * len(self.words), argument))
            self._pack(libcuda.configuration(launch.blocks, launch.threads, shared_bytes, _STREAM, early))

    def _pack(self, field: object) -> None:
        """Appends a field's words, and notes those that each run must fill."""
        if isinstance(field, int):
            self.words.append(field)
        elif isinstance(field, Address):
            self.pointers.append((len(self.words), field.name, field.offset))
            self.words.append(0)
        elif isinstance(field, bytes | float | None):
            if field is structs.ALPHA:
                self.scalars.append(8 * len(self.words))
            self.words.frombytes(field if isinstance(field, bytes) else struct.pack("d", field or 0))
        else:
            for _, each in structs.fields(field):
                self._pack(each)

    def __call__(self, frame: Frame) -> None:
        words, addresses, alpha, beta = self.words[:], frame.addresses, frame.alpha, frame.beta
        first = addresses["arguments"] = words.buffer_info()[0]
        stream = frame.context.uncaptured_stream() if self.selects else frame.context.stream()
        addresses[_STREAM.name] = stream
        if self.selects:
            letter = MailedLetter(self.device, SELECTION.size, stream)
            addresses[structs.MAILBOX.name] = letter.mailbox.address
            frame.selection = functools.partial(_selection_in, letter)
        for index, name, offset in self.pointers:
            words[index] = addresses[name] + offset
        for start in self.scalars:
            struct.pack_into("4d", words, start, alpha.real, alpha.imag, beta.real, beta.imag)
        for kernel, configuration, argument in self.kernels:
            launch_configured(kernel, first + configuration, first + argument)


def _selection_in(letter: MailedLetter) -> tuple[Any, ...]:
    """Waits for the selection in a letter, and returns its fields."""
    return SELECTION.unpack(letter.contents())
