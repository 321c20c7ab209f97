"""Programs for the GPU, built without one: their launches, their scratch and their structs."""

import itertools
import logging
import math
import re

import numpy as np
import pytest
from gpu_programs import WORKSPACE_LIMIT, card, emulated, first, layout, problem, unusual, usual

import ozaki
from ozaki.core import cache, steps
from ozaki.core.stack import Address
from ozaki.cuda import compiler, entrywise_launches, solver_launches, structs
from ozaki.cuda.launches import STARTING_EARLY, launches
from ozaki.engine import program
from ozaki.planning import budgets, rows, screening, selection
from ozaki.planning.search import Search

H100 = card()


def all_steps(built):
    return list(built.unroll() if built.unroll else built.head)


def kernels(built):
    return [(each.kernel, each.blocks) for step in all_steps(built) for each in launches(step, built.card)]


def leaves(value, path=""):
    """Yields each word of a struct, or each run of packed words, with its path in C++."""
    if isinstance(value, int | float | bytes | Address | None):
        yield path, value
        return
    for name, field in structs.fields(value):
        yield from leaves(field, f"{path}[{name}]" if isinstance(name, int) else f"{path}.{name}")


def test_a_mid_size_product_is_one_program_of_five_launches():
    built = first(problem(layout((2048, 2048)), layout((2048, 2048)), method="auto"))
    strips, squares = 2 * 64 * 16, 32 * 32
    assert kernels(built) == [
        ("measure_chunks", strips),
        ("measure_rows", 2 * 2048 // 16),
        ("encode", strips),
        ("multiply", 132),
        ("decode", squares),
    ]
    assert {step.gate.level for step in built.head[1:]} == {built.outcome.gated_level}
    assert built.outcome.candidates.budgets[built.outcome.gated_level].scheme.gemms == 14
    with pytest.raises(AttributeError):
        built.head = ()


@pytest.mark.parametrize(("batch", "screens"), [((2, 1, 2), True), ((2, 1, 2, 1, 2, 1, 2), False)])
def test_a_large_product_is_screened_if_a_kernel_takes_its_axes(batch, screens):
    a, b = layout((*batch, 4096, 4096)), layout((2,) * len(batch) + (4096, 4096))
    assert (kernels(first(problem(a, b, method="auto")))[0][0] == "screen") == screens


@pytest.mark.parametrize(
    ("order", "dtype", "screens"),
    [(1024, "D", False), (2048, "D", True), (2048, "d", False), (2560, "d", True)],
)
def test_a_product_is_screened_unless_easy_data_would_notice(order, dtype, screens):
    square = layout((order, order), dtype)
    assert (kernels(first(problem(square, square, method="auto")))[0][0] == "screen") == screens


@pytest.mark.parametrize("dtypes", ["dd", "dD"])
@pytest.mark.parametrize("workspace_limit", [WORKSPACE_LIMIT, 2**20])
def test_only_the_launch_after_the_screen_has_a_head_start_and_only_one_gives_up(dtypes, workspace_limit):
    """Two types take two launches in each round of measuring, and little memory takes several rounds."""
    product = problem(*(layout((4096, 4096), dtype) for dtype in dtypes), method="auto")
    made = [
        x for step in all_steps(first(product, workspace_limit=workspace_limit)) for x in launches(step, H100)
    ]
    assert [each.kernel for each in made[:2]] == ["screen", "measure_chunks"]
    measuring = [each.argument for each in made if each.kernel == "measure_chunks"]
    assert [index for index, each in enumerate(measuring) if each["head_start"]] == [0]
    (giving_up,) = (each for each in measuring if each["outbox"]["mailbox"])
    assert giving_up["measure"]["finished"]  # It belongs to the round that would make the selection.


def test_a_native_product_is_one_step_and_no_memory():
    built = first(problem(layout((3, 64, 64)), layout((64, 64), order="F"), method="auto"))
    assert ([type(step) for step in built.head], built.memory) == ([steps.Blas], ())


def test_a_size_past_32_bits_reaches_cublas_whole():
    k = 2**32 + 5
    (step,) = first(problem(layout((1, k), "f"), layout((k, 1), "f"), method="auto")).head
    assert step.left.columns == k


def test_a_program_prints_its_memory_and_steps(caplog):
    with caplog.at_level(program.TRACE, "ozaki"):
        ozaki.matmul(np.ones((3, 200)) / 3, np.ones((200, 5)) / 7, method="ozaki2", device="cpu")
    title, *lines = caplog.records[0].getMessage().splitlines()
    assert title == "emulated product on the CPU"
    assert [line.split()[0] for line in lines[-4:]] == ["Measure", "Encode", "Multiply", "Decode"]
    assert "a[1×3×200 float64]" in lines[-4] and "sums of the product" in lines[-5]
    assert program.TRACE < logging.DEBUG


def test_new_scalars_and_addresses_are_a_warm_call_and_the_cache_is_bounded():
    rng = np.random.default_rng(0)
    sizes = []
    for alpha, beta in (2, 3), (0.5, -1), (7.5, 0.25):
        a, b, c = rng.standard_normal((3, 40, 40))
        with ozaki.record() as log:
            ozaki.dgemm(alpha, a, b, beta, c, method="ozaki2", accuracy=30, device="cpu")
        assert log[0].method == "ozaki2"
        sizes.append(cache.cached.cache_info().currsize)
    assert sizes[0] == sizes[-1] > 0
    assert cache.cached.cache_info().maxsize == cache.MOST_ENTRIES


def random_programs(rng):
    """Returns a random problem, its first program and its emulating one, and their workspace limit."""
    m, n, k = rng.integers(1, 700, 3).tolist()
    batches = [tuple(rng.choice([1, size]) for size in (2, 3)[: rng.integers(3)][::-1]) for _ in range(2)]
    batches = [(1,) * (2 - len(each)) + tuple(map(int, each)) for each in batches]
    batches[1] = tuple(x if y != 1 and x != 1 else y for x, y in zip(*batches, strict=True))
    a, b = (
        layout(
            batch + shape,
            rng.choice(list("dDfl")[: 3 + side]),
            rng.choice([0, 0, None]),
            rng.choice(["C", "F"]),
        )
        for side, (batch, shape) in enumerate(zip(batches, ((m, k), (k, n)), strict=True))
    )
    more = {"bias": layout((n,), device=rng.choice([0, None]))} if rng.random() < 0.3 else {}
    workspace_limit = int(rng.choice([WORKSPACE_LIMIT, 2**24, 2**22]))
    product = problem(
        a,
        b,
        workspace=None if workspace_limit == WORKSPACE_LIMIT else workspace_limit,
        accuracy=[30, "normwise"][m % 2],
        **more,
    )
    opening = first(product, workspace_limit=workspace_limit)
    held = sum(size for region, size in opening.memory if region.lasting and region.counted)
    later = emulated(opening.outcome, repair=True, workspace_limit=workspace_limit - held)
    return product, opening, later, workspace_limit


def extents(step):
    """Yields the start and size of the scratch that a step touches, as its launches' arguments give them."""
    for launch in launches(step, H100):
        argument = launch.argument
        if launch.kernel == "measure_chunks":
            for side in argument["measure"]["factors"]["sides"]:
                count, height, width = side.panel.view.window.shape
                yield side.chunks, count * height * -(-width // 128) * 32
                yield (
                    side.panel.rows.first,
                    ((count - 1) * side.panel.rows.pitch + height) * rows.ROW.itemsize,
                )
                yield side.panel.rows.slabs, count * -(-side.panel.rows.pitch // 256) * 8
        if launch.kernel == "encode":
            for side in argument["factors"]["sides"]:
                count, _, width = side["panel"].view.window.shape
                yield (
                    side["planes"],
                    count * side["digits"] * side["forms"] * side["stored_rows"] * -(-width // 128) * 128,
                )
        if launch.kernel == "multiply":
            out, count = argument["out"], argument["matrices"]
            yield out["data"], count * out["planes"] * out["groups"] * -(-out["rows"] // 64) * 64 * 64
            for side, window in (argument["left"], step.block.left), (argument["right"], step.block.right):
                stored = window.shape[0] * side["forms"] * side["plane_stride"]
                yield side["data"], stored + -(-len(window.rows) // 256) * 256 * 128 - side["chunk_stride"]


@pytest.mark.parametrize("seed", range(40))
def test_every_launch_stays_within_its_own_scratch(seed):
    product, opening, later, workspace_limit = random_programs(np.random.default_rng(seed))
    lasting = {region.name for region, _ in opening.memory if region.lasting}
    kept = [part for part in opening.parts if part.at.name in lasting]
    for built, parts in (opening, opening.parts), (later, (*kept, *later.parts)):
        sizes = {region.name: size for region, size in (*opening.memory, *built.memory)}
        assert sum(size for region, size in built.memory if region.counted) <= workspace_limit
        assert all(at.offset % 512 == 0 and at.offset + size <= sizes[at.name] for at, size, _ in parts)
        live = sorted((at, size) for at, size, use in parts if not use.startswith("chunks"))
        assert all(at.plus(size) <= following for (at, size), (following, _) in itertools.pairwise(live))
        names = {*sizes, "mailbox", *(stack.at.name for stack in product.stacks if stack.device is not None)}
        for step in all_steps(built):
            for launch in launches(step, H100):
                assert 0 < launch.blocks < 2**31
                assert {x.name for _, x in leaves(launch.argument) if isinstance(x, Address)} <= names
            for start, size in extents(step):
                assert any(at <= start and start.plus(size) <= at.plus(length) for at, length, _ in parts)
    written = [step.result.block.out for step in all_steps(later) if isinstance(step, steps.Decode)]
    assert sum(math.prod(window.shape) for window in written) == product.job.entries


def test_a_long_program_is_not_kept_whole():
    setup = first(problem(layout((8192, 8192)), layout((8192, 8192)))).outcome
    built = emulated(setup, workspace_limit=2**20)
    assert len(built.head) == program.MOST_STEPS
    assert list(itertools.islice(built.unroll(), program.MOST_STEPS)) == list(built.head)


PRELUDE = """
template <class T> __device__ T argument_of(void (*)(T));
template <class T> constexpr char KIND = 'b';
template <> constexpr char KIND<i64> = 'i';
template <> constexpr char KIND<double> = 'f';
template <class T> constexpr char KIND<T*> = 'p';
template <class T> constexpr char KIND<T&> = KIND<T>;
#define FIELD(T, path, offset, size, kind) static_assert(__INTADDR__(&((T*)0)->path) == offset && \\
    sizeof(((T*)0)->path) == size && (kind == 'b' || KIND<decltype(((T*)0)->path)> == kind), #T "." #path);
"""
RECORDS = {
    "measure": {"Row": rows.ROW, "Summary": np.dtype([(name, "f8") for name in rows.Summary._fields])},
}
SIZES = {
    "screen": {"Vote": screening.VOTE.itemsize},
    "measure": {"Chunk": rows.CHUNK_RECORD, "Member": 5 * 8, "Selection": steps.SELECTION.size},
    "multiply_hopper": {"Sum": structs.SUM.size},
}


def layout_checks(launch):
    """Returns C++ that compiles only if each field of the launch's argument lies where the kernel has it."""
    lines, offset = [PRELUDE, f"using Argument = decltype(argument_of({launch.kernel}));"], 0
    for path, value in leaves(launch.argument):
        kind = {bytes: "b", float: "f", int: "i", bool: "i"}.get(
            type(value), "i" if value is structs.PLANE else "p"
        )
        size = len(value) if kind == "b" else 8
        kind = "b" if isinstance(launch.argument, tuple) and kind == "i" else kind  # It may be an address.
        lines.append(f"FIELD(Argument, {path[1:]}, {offset}, {size}, '{kind}')")
        offset += size
    for name, size in (SIZES.get(launch.variant.source, {}) | {"Argument": offset}).items():
        lines.append(f"static_assert(sizeof({name}) == {size});")
    for name, dtype in RECORDS.get(launch.variant.source, {}).items():
        lines += [f"FIELD({name}, {x}, {at}, {own.itemsize}, 'b')" for x, (own, at) in dtype.fields.items()]
    assert offset <= 4096  # Not every driver takes a larger argument.
    return "\n".join(lines)


def one_launch_of_each_kernel():
    ampere = card((8, 0))
    found = {}
    for on, programs in (ampere, usual(ampere)), (H100, itertools.chain(usual(H100), unusual(H100))):
        for step in (step for built in programs for step in built.head):
            for launch in launches(step, on):
                found.setdefault(f"{launch.variant.source}-{launch.kernel}", (launch, on))
    for launch in *solver_launches.samples(H100), *entrywise_launches.samples(np.dtype("D")):
        found.setdefault(f"{launch.variant.source}-{launch.kernel}", (launch, H100))
    return found


def compile_with(monkeypatch, launch, on, checks):
    pytest.importorskip("cuda.bindings.nvrtc")
    source = f'#include "{launch.variant.source}.cu"\n{checks}'
    monkeypatch.setitem(compiler._sources(), "checked.cu", source.encode())
    # The checks need only the front end, which takes a tenth of the time.
    flags = ("--fdevice-syntax-only",) if compiler.nvrtc_version() >= (13, 0) else ()
    compiler.build("checked", launch.variant.macros, on.architecture, flags)


@pytest.mark.parametrize("name", one_launch_of_each_kernel())
def test_each_field_lies_where_the_compiled_struct_has_it(monkeypatch, name):
    launch, on = one_launch_of_each_kernel()[name]
    compile_with(monkeypatch, launch, on, layout_checks(launch))


@pytest.mark.parametrize("kernel", sorted(STARTING_EARLY))
def test_a_kernel_that_starts_early_waits_before_it_touches_global_memory(monkeypatch, kernel):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    monkeypatch.setattr(nvrtc, "nvrtcGetCUBINSize", nvrtc.nvrtcGetPTXSize)
    monkeypatch.setattr(nvrtc, "nvrtcGetCUBIN", nvrtc.nvrtcGetPTX)
    variants = [each.variant for each, _ in one_launch_of_each_kernel().values() if each.kernel == kernel]
    assert variants
    for variant in variants:
        ptx, _ = compiler.build(variant.source, variant.macros, H100.architecture.replace("sm_", "compute_"))
        body = ptx.decode().partition(f".entry {kernel}(")[2]
        first_access = re.search(r"\s(ld|st|atom|red|cp)\.(?!param|shared|local|const)", body)
        assert 0 <= body.find("griddepcontrol.wait") < first_access.start()


def test_two_fields_in_the_wrong_order_are_noticed(monkeypatch):
    launch, on = one_launch_of_each_kernel()["prove-prove"]
    swapped = launch._replace(argument={"right": None} | launch.argument)
    with pytest.raises(RuntimeError, match=r"Argument\.right"):
        compile_with(monkeypatch, launch, on, layout_checks(swapped))


@pytest.mark.parametrize("accuracy", ["entrywise", "normwise", 20, 50])
@pytest.mark.parametrize("dtype", "dD")
def test_the_selection_is_the_plan_that_the_search_would_find(accuracy, dtype):
    """The summaries are of rows that range from flat to concentrated, and from narrow to wide."""
    rng, k, settled = np.random.default_rng(1), 8192, set()
    product = problem(layout((k, k), dtype), layout((k, k), dtype), accuracy=accuracy, method="auto")
    setup = first(product).outcome

    def summary():
        norm, spread, bits = 2 ** rng.uniform(0, 6.5), 2 ** rng.uniform(0, 4), rng.integers(30, 90)
        flatness = rng.uniform(0, 1) * k**0.5
        figures = 1, 1, 1, flatness, spread, flatness * spread, rng.uniform(0.3, 1.1)
        return rows.Summary(0, bits + 1, norm * 2.0**bits, norm, *figures)

    for _ in range(200):
        summaries = summary(), summary()
        level, used = selection.first_level(setup.candidates.ladder, *summaries)
        search = Search(setup.goal, setup.job, summaries, 0)
        if level >= 0:
            plan = search.fixed_point() if setup.goal.is_fixed_point else search.by_maxima()
            assert plan.budget == setup.candidates.budgets[level]
            assert plan.bound == pytest.approx(setup.goal.promise.bound(used))
            settled.add(plan.budget.scheme.gemms)
    assert len(settled) > 1 and max(settled) >= budgets.ordinary(setup.goal.promise).gemms
