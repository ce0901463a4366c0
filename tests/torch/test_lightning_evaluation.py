"""A plain Loader in Lightning's sanity check, validation, test and predict."""

import json

import pytest

from support.launching import loopback
from support.scripts import run_script

SCRIPT = """
import collections, json, sys
import lightning, numpy as np, torch
from dataserver_client import Loader

seen = collections.defaultdict(list)

def loader(**options):
    return Loader({"x": np.arange(23)}, 4, output="torch", workers=1, **options)

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.passes = 0
    def note(self, kind, batch):
        kind = "sanity" if self.trainer.sanity_checking else kind
        seen[f"{kind} {self.passes}"] += batch.x.tolist()
    def count(self):
        self.passes += 1
    on_validation_start = on_test_start = on_predict_start = count
    def training_step(self, batch):
        return self.weight.sum()
    def validation_step(self, batch, index, dataloader_idx=0):
        self.note(f"validation{dataloader_idx}", batch)
    def test_step(self, batch):
        self.note("test", batch)
    def predict_step(self, batch):
        self.note("predict", batch)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

model, held_out = Model(), loader()
trainer = lightning.Trainer(
    accelerator="cpu", devices=int(sys.argv[1]), max_epochs=2, logger=False,
    val_check_interval=3 // int(sys.argv[1]), enable_checkpointing=False, enable_progress_bar=False,
)
trainer.fit(model, loader(shuffle=True), [held_out, loader(shuffle=True)])
trainer.validate(model, held_out, verbose=False)
trainer.test(model, held_out, verbose=False)
trainer.predict(model, held_out)
with open(f"seen{trainer.global_rank}.json", "w") as file:
    json.dump(seen, file)
trainer.strategy.barrier()
"""


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("devices", "validations"), [(1, 4), (2, 6)])
def test_every_pass_sees_every_record_once(tmp_path, devices, validations):
    pytest.importorskip("lightning")
    run_script(tmp_path, SCRIPT, devices, timeout=500, **loopback())
    ranks = [json.loads((tmp_path / f"seen{rank}.json").read_text()) for rank in range(devices)]
    passes = {name: sorted(x for seen in ranks for x in seen[name]) for name in ranks[0]}
    assert len(passes.pop("sanity 1")) == 2 * 2 * 4 * devices
    assert list(passes.values()) == [list(range(23))] * (2 * validations + 3)
