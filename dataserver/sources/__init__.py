"""Reads bytes from databases, folders and array files."""
