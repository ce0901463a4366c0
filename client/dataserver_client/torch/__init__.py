"""A DataLoader that takes the place of torch's. Importing this package imports torch."""

from dataserver_client.torch.dataloader import DataLoader
from dataserver_client.torch.frameworks.installation import install

__all__ = ["DataLoader", "install"]
