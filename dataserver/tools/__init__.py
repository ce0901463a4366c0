"""The work behind the commands that write files: `pack` and `mean`."""
