"""The decisions: which method, how many INT8 products, which entries to repair, and in what blocks."""
