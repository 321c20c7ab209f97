// Encode for Strassen's algorithm: the planes of its seven operands, each a quadrant in size.
// A block reads the same strip of every quadrant, and sums the rounded integers, which is exact.
// Macro: LINKS, from schemes/strassen.py.
#include "planes.cuh"

struct Link {
    int product, keep, sign, row_half, k_half;
};
__constant__ Link links[] = {LINKS};

constexpr int BLOCKS = BALANCED || PARTS * WORDS > 4 ? 1 : PARTS * WORDS > 2 ? 2 : 3;  // on a multiprocessor

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS) void encode_halves(
    const __grid_constant__ View view, const int* shifts, Table<Row> rows, Scaling scaling, i64 half_rows,
    i64 form_count, uint4* planes) {
    constexpr int PRODUCTS = sizeof links / sizeof(Link);
    const Place corner(view, half_rows, ceil_div(view.columns, 2));
    const Destination destination(corner, planes, PRODUCTS * form_count);

    Digit sums[OWNED][PARTS] = {};
#pragma unroll 1
    for (const Link link : links) {
        Place place = corner;
        place.row += link.row_half * half_rows, place.chunk += link.k_half * place.chunks;
        const Strip strip(view, place, shifts);
        // Rows are mixed, so one that is absent or not finite must count as zero.
        const Row row = rows.at(place.matrix, min(place.row, u32(view.rows) - 1));
        const bool counts = place.row < view.rows && !row.nonfinite;
        const int exponent = scaling.exponent(row);
#pragma unroll
        for (int i = 0; i < OWNED * PARTS; ++i) {
            const bool negative = (link.sign < 0) != (i % PARTS && view.conjugate);
            const double x = strip.scaled(i / PARTS, i % PARTS, exponent) * unit_with_sign(negative);
            Digit& sum = sums[i / PARTS][i % PARTS];
            if (!link.keep) sum = {}, sum.word[WORDS - 1] = OFFSET;
            sum.negate_if(link.keep < 0);  // which leaves the offset as it is
            sum.add(nearest_integer(counts ? x : 0));
        }
        destination.write_forms(link.product, form_count, sums);
    }
}
