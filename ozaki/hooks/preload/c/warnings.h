// Writes to the program's standard error, unless the program has since opened a file of its own in its place.
#pragma once
#include "call.h"

// Writes one line, from parts that end with NULL.
void say(const char *first, ...);

// Says why a call was passed on, but only for the first such call of a process.
void warn_once(const struct call *call, const char *why);
