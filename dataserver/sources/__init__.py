"""Reads bytes from databases: one file a kind of database."""
