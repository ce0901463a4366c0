"""Keeps the training loader's state in the Hugging Face Trainer's checkpoints.

The Trainer prepares its loaders and skips batches with Accelerate, which has its own patches. Each
run empties Accelerate's list of loaders and then prepares the one for training first.
"""

from typing import Any

from transformers.trainer import Trainer

from dataserver_client.torch.frameworks.checkpoints import load_loaders, save_loaders
from dataserver_client.torch.frameworks.wrapping import wrap


def patch() -> None:
    wrap({(Trainer, "_save_rng_state"): _save, (Trainer, "_load_optimizer_and_scheduler"): _load})


def _save(original: Any, trainer: Any, output_dir: str) -> None:
    original(trainer, output_dir)
    save_loaders(output_dir, trainer.accelerator._dataloaders[:1], trainer.args.process_index)


def _load(original: Any, trainer: Any, checkpoint: str | None) -> None:
    """The Trainer loads its generators only after the first batch, which is too late."""
    original(trainer, checkpoint)
    if checkpoint is not None and not trainer.args.ignore_data_skip:
        load_loaders(checkpoint, trainer.accelerator._dataloaders[:1], trainer.args.process_index)
