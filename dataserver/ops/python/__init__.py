"""The op for T.Python, which calls a user's function on each image or each whole sample."""
