"""Plain data: how arrays lie in memory, the steps of a program, and the options of a call."""
