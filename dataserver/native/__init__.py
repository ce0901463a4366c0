"""The hottest loops, in C where the extension is built and in Python otherwise."""
