"""Where each kernel stands, read from the recordings: what `results` shows."""
