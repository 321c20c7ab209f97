"""The public functions. Each checks its arguments, and turns them into problems for the engine to solve."""
