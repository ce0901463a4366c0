"""What the container and cluster tests ask of every daemon."""

from pathlib import Path

from dataserver_client import transforms as T

ROOT = Path(__file__).parents[2]

# Random crops, so that equal bytes mean equal draws too. A batch is too large for one packet.
RECIPE = {
    "batch_size": 4,
    "shuffle": True,
    "seed": 7,
    "transforms": [T.RandomResizedCrop(96), T.RandomHorizontalFlip()],
}


def documents(name):
    """Those of a YAML file in deploy/."""
    import yaml

    return list(yaml.safe_load_all((ROOT / "deploy" / name).read_text()))
