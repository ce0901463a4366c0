"""A DataLoader that takes the place of torch's. Importing this package imports torch."""

from dataserver_client.torch.dataloader import DataLoader

__all__ = ["DataLoader"]
