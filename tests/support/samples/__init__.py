"""Each module here writes the data that the examples of some pages name."""
