"""The `dataserver` command: one file a subcommand."""
