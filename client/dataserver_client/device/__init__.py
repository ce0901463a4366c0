"""From batches in host memory to batches on a GPU. Importing this imports no CUDA library."""

from dataserver_client.device.base import Device
from dataserver_client.device.cuda import open_device
from dataserver_client.device.feed import DeviceFeed

__all__ = ["Device", "DeviceFeed", "open_device"]
