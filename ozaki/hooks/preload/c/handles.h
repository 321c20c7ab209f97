// Reads what its handle or its descriptors say of a call to cuBLAS or cuSOLVER.
#pragma once
#include "call.h"

enum type cuda_type(word code);

// Gives a call of cublasLtMatmul the arguments of a GEMM. Returns whether its shapes agree.
bool read_descriptors(struct call *call);

// Finds the call's stream, and returns whether it could.
bool read_stream(struct call *call);

// Finds where the scalars are, and any bias. Returns whether the call is a plain one, in its own precision.
bool read_modes(struct call *call);
