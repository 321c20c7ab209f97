#include "queries.h"

#include "arguments.h"

enum { OF_SCALARS, OF_REALS, OF_INTEGERS, WORKSPACES, INFO = WORKSPACES, LONGEST = INT32_MAX };

// Returns how the call reads with workspaces of these lengths, or with its own if there are none.
// With no library to say otherwise, its integers have 32 bits.
static enum reading read_with(const struct call *call, const int32_t lengths[WORKSPACES]) {
    struct call trial = *call;
    if (lengths) trial.lwork = (word)&lengths[0], trial.lrwork = (word)&lengths[1], trial.liwork = (word)&lengths[2];
    for (int index = 0; index < MOST_OPERANDS; index++) trial.operands[index].address |= 1;  // A query needs no arrays.
    return read_arguments(&trial);
}

// Returns the least length of one workspace that the routine's row in routines.py allows.
static int32_t least_length_of(const struct call *call, int workspace) {
    int32_t lengths[] = {LONGEST, LONGEST, LONGEST}, too_short = 0, enough = LONGEST;
    while (enough - too_short > 1) {
        lengths[workspace] = too_short + (enough - too_short) / 2;
        if (read_with(call, lengths) == ILLEGAL) too_short = lengths[workspace];
        else enough = lengths[workspace];
    }
    return enough;
}

bool answer_query(const struct call *call) {
    static const int8_t OPERANDS[ROUTINES][WORKSPACES + 1] = QUERY_OPERANDS;
    const int8_t *operands = OPERANDS[call->symbol->routine];
    if (read_with(call, NULL) != NOT_OURS || read_with(call, (int32_t[]){LONGEST, LONGEST, LONGEST}) == ILLEGAL)
        return false;
    for (int workspace = 0; workspace < WORKSPACES; workspace++) {
        void *first = operands[workspace] < 0 ? NULL : (void *)call->operands[operands[workspace]].address;
        if (!first) continue;
        // A length is rounded up to 24 bits, so that a float holds it.
        const word least = least_length_of(call, workspace), length = least >> 24 ? (least + 127) / 128 * 128 : least;
        if (workspace == OF_INTEGERS) *(int32_t *)first = (int32_t)least;
        else if (call->symbol->type & 1) *(double *)first = (double)length;
        else *(float *)first = (float)length;
    }
    *(int32_t *)call->operands[operands[INFO]].address = 0;
    return true;
}
