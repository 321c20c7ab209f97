// Answers LAPACK's workspace queries for a program that looked for an optional LAPACK, has none, and found us.
#pragma once
#include "call.h"

// Answers a call whose arguments are still as they came, if it is a legal query. Returns whether it was.
bool answer_query(const struct call *call);
