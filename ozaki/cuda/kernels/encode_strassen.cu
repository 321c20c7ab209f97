// This kernel encodes a factor for Strassen's algorithm, as the planes of seven operands, each a quadrant in size.
// A block reads the same strip of every quadrant, and sums the rounded integers, which is exact.
#include "planes.cuh"

// The operand of `product` is `keep` times the previous link's, plus `sign` times one quadrant.
struct Link {
    i64 product, keep, sign, row_half, k_half;
};
constexpr int PRODUCTS = 7;

// Each factor has its own links, which come from schemes/strassen.py, and so its own launch.
struct EncodeStrassen {
    Encode encode;
    Link links[PRODUCTS];
};

// This many blocks must fit on a multiprocessor, which limits the registers.
constexpr int BLOCKS = BALANCED || PARTS * WORDS > 4 ? 1 : PARTS * WORDS > 2 ? 2 : 3;

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS) void encode_strassen(
    const __grid_constant__ EncodeStrassen argument) {
    const Encode& encode = argument.encode;
    if (!encode.gate.opens()) return;
    const Encoded& side = encode.factors.sides[0];
    const View& view = side.panel.view;
    const Place corner(view, blockIdx.x, side.stored_rows, ceil_div(view.columns, 2));
    const Destination destination(corner, side.planes, PRODUCTS * side.forms);

    Digit sums[OWNED][PARTS] = {};
#pragma unroll 1
    for (const Link link : argument.links) {
        Place place = corner;
        place.row += link.row_half * side.stored_rows, place.chunk += link.k_half * place.chunks;
        const Strip strip(view, place, side.panel.shifts);
        // Rows are mixed, so one that is absent or not finite must count as zero.
        const Row row = side.panel.rows.at(place.matrix, min(place.row, u32(view.rows) - 1));
        const bool counts = place.row < view.rows && !row.nonfinite;
        const int exponent = side.scaling.exponent(row);
#pragma unroll
        for (int i = 0; i < OWNED * PARTS; ++i) {
            const bool negative = (link.sign < 0) != (i % PARTS && view.conjugate);
            const double x = strip.scaled(i / PARTS, i % PARTS, exponent) * unit_with_sign(negative);
            Digit& sum = sums[i / PARTS][i % PARTS];
            if (!link.keep) sum = {}, sum.word[WORDS - 1] = OFFSET;
            sum.negate_if(link.keep < 0);  // Negating leaves the offset as it is.
            sum.add(nearest_integer(counts ? x : 0));
        }
        destination.write_forms(link.product, side.forms, sums);
    }
}
