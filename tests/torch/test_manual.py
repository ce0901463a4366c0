"""The manual's examples that need torch."""

import pytest
from accelerate import Accelerator
from torchvision import transforms

import torch
from dataserver_client.torch import DataLoader
from support import manual

EXAMPLES = [example for example in manual.examples() if example.needs_torch]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_an_example_runs(example, tmp_path):
    manual.write_files(tmp_path)
    dataset = torch.utils.data.TensorDataset(torch.arange(600.0))
    loader = DataLoader(dataset, 256, shuffle=True, num_workers=2)
    source = example.source.replace("num_workers=8", "num_workers=2")
    manual.run(
        example._replace(source=source),
        tmp_path,
        torch=torch,
        DataLoader=DataLoader,
        dataset=dataset,
        loader=loader,
        model=torch.nn.Linear(1, 1),
        path=tmp_path / "checkpoint.pt",
        checkpoint={"loader": loader.state_dict()},
        epochs=2,
        accelerator=Accelerator(cpu=True),
        torchvision_compose=transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()]),
        jitter=transforms.ColorJitter(0.2),
        my_dataset=[torch.ones(n) for n in range(1, 9)],
        pad=torch.nn.utils.rnn.pad_sequence,
    )
    loader.close()
