"""What the applications share: their command line, the choice of device, and the comparison of settings."""
