"""Stored pickles of `T.Python` name this module."""

from dataserver_client.usercode.pickles import Code

__all__ = ["Code"]
