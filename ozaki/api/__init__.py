"""What users call: thin fronts on the one product routine."""
