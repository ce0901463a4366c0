"""Trains on an ImageFolder with Lightning. Only the import of DataLoader is unusual.

    python examples/lightning_folder.py FOLDER [--devices 2] [--resume checkpoints/NAME.ckpt]

Lightning's checkpoints hold the loader's position, so a run goes on from the middle of an epoch.
"""

import argparse
import hashlib

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from torchvision import datasets, transforms

import torch
from dataserver_client.torch import DataLoader
from torch import nn


class Classifier(lightning.LightningModule):
    def __init__(self, folder: str, batch_size: int) -> None:
        super().__init__()
        augment = [transforms.RandomResizedCrop(32), transforms.RandomHorizontalFlip()]
        transform = transforms.Compose([*augment, transforms.ToTensor()])
        self.images = datasets.ImageFolder(folder, transform)
        self.batch_size = batch_size
        self.network = nn.Sequential(
            *(nn.Conv2d(3, 16, 5, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()),
            nn.Linear(64, len(self.images.classes)),
        )

    def train_dataloader(self) -> DataLoader:
        # After an epoch's end Lightning restores no loader. With a seed of its own, it needn't.
        seeded = torch.Generator().manual_seed(0)
        return DataLoader(self.images, self.batch_size, True, num_workers=2, generator=seeded)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.network(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--limit-train-batches", type=int)
    parser.add_argument("--reload", action="store_true", help="make a new loader for each epoch")
    parser.add_argument("--checkpoints", default="checkpoints")
    parser.add_argument("--save-every", type=int, default=10, help="steps")
    parser.add_argument("--resume", help="a checkpoint")
    args = parser.parse_args(arguments)

    lightning.seed_everything(0)
    model = Classifier(args.folder, args.batch_size)
    kept = {"dirpath": args.checkpoints, "save_top_k": -1}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=args.devices,
        max_epochs=args.epochs,
        limit_train_batches=args.limit_train_batches,
        reload_dataloaders_every_n_epochs=int(args.reload),
        callbacks=[
            ModelCheckpoint(filename="{step}", every_n_train_steps=args.save_every, **kept),
            ModelCheckpoint(filename="{epoch}", every_n_epochs=1, **kept),
        ],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, ckpt_path=args.resume)
    if trainer.is_global_zero:
        weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
        digest = hashlib.sha256(weights.tobytes()).hexdigest()[:16]
        print(f"weights {digest} after {trainer.global_step} steps")


if __name__ == "__main__":
    main()
