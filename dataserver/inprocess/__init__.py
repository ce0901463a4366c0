"""The native decoder and steps, for one image at a time in the caller's own process."""
