// Copies a call's operands between the program's memory and the memory that it shares with the helper.
// Only what the original routine would read is read, and only what it would write is written.
#pragma once
#include "call.h"

// Gives `packed`, a copy of the call, the places of its operands in shared memory, and their total size.
void pack_operands(const struct call *call, struct call *packed);

// Returns which special values were seen, for `copy_out`.
unsigned copy_in(const struct call *call, const struct call *packed, char *shared);

// Has the kernel provide the pages of a result that is still untouched. It changes no value.
void prepare_results(const struct call *call, const struct call *packed, char *shared);

// Returns the floating-point exceptions that the original routine would have raised, for `raise_exceptions`.
unsigned copy_out(const struct call *call, const struct call *packed, char *shared, unsigned seen);

void raise_exceptions(unsigned exceptions);
