"""Moves batches from host memory to a GPU. Importing this package imports no CUDA library."""

from dataserver_client.device.base import Device
from dataserver_client.device.cuda import open_device

__all__ = ["Device", "open_device"]
