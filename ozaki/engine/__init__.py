"""The engine builds a program for each problem, runs it, and reports how the product was computed."""
