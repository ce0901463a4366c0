"""A user's own Python: on its way to the workers, and its results on their way back."""
