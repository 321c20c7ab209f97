"""Hard matrices for QR, SVD, polar, eigh, the projector and expm, and the errors that they are held to."""
