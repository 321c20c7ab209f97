"""One adapter for each array library. Each operand is described here once, and then known by its address."""
