"""From a problem to a program, and from a program to a result and its report."""
