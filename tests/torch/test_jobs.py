"""Real jobs of several ranks, with gloo."""

import json
import textwrap

import pytest

from support.launching import loopback, torchrun
from support.scripts import run_script

pytestmark = pytest.mark.timeout(600)

COMMON = """
import json, os, sys
import numpy as np, torch, torch.distributed as dist, torch.multiprocessing as mp
from dataserver_client import Loader, UsageError
from dataserver_client.torch import DataLoader

class Numbers:
    '''Each record says which session made it. A daemon has one of its own.'''
    def __init__(self, length):
        self.length = length
    def __len__(self):
        return self.length
    def __getitem__(self, index):
        return index, os.getsid(0)

def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values

def report(**values):
    if dist.get_rank() == 0:
        print("REPORT", json.dumps(values), flush=True)
"""


def script(source):
    return COMMON + textwrap.dedent(source)


def reports(output):
    return [json.loads(line[7:]) for line in output.splitlines() if line.startswith("REPORT ")]


def test_each_record_counts_once_on_any_number_of_ranks(tmp_path):
    source = """
        def count(loader, steps=None):
            total = torch.zeros(1003, dtype=torch.int64)
            for step, batch in enumerate(loader, 1):
                here = torch.bincount(batch.number, minlength=1003)
                dist.all_reduce(here)
                total += here
                if step == steps:
                    break
            return total.tolist()

        def rank(number, ranks):
            store = f"file://{os.getcwd()}/{ranks}"
            dist.init_process_group("gloo", store, rank=number, world_size=ranks)
            loader = Loader({"number": np.arange(1003)}, 10, shuffle=True, output="torch")
            if ranks == 4:
                whole = count(loader)
                if number == 0:
                    next(iter(loader))
                report(whole=whole, peeked=count(loader), part=count(loader, 7))
                if number == 0:
                    with open("state.json", "w") as file:
                        json.dump(loader.state_dict(), file)
            else:
                with open("state.json") as file:
                    loader.load_state_dict(json.load(file))
                report(rest=count(loader))
            dist.barrier()

        for ranks in (4, 2, 8):
            mp.start_processes(rank, (ranks,), ranks, start_method="fork")
    """
    first, *resumed = reports(run_script(tmp_path, script(source), timeout=400, **loopback()))
    assert first["whole"] == first["peeked"] == [1] * 1003 and sum(first["part"]) == 280
    assert resumed == [{"rest": [1 - seen for seen in first["part"]]}] * 2


def test_spawned_ranks_share_a_daemon_that_catches_their_mistakes(tmp_path):
    source = """
        def rank(number):
            loader = Loader(Numbers(21), 4, shuffle=True, workers=1)  # before there is a job
            dist.init_process_group("gloo", rank=number, world_size=2)
            seen = [np.stack(batch, 1).tolist() for batch in loader]
            refusal = ""
            seeded = Loader(Numbers(21), 5, shuffle=True, seed=number)
            for turn in range(2):
                try:
                    if turn == number:
                        next(iter(seeded))
                except UsageError as error:
                    refusal = str(error)
                dist.barrier()
            if number == 0:
                list(Loader(Numbers(21), 6))
            report(seen=gathered(sum(seen, [])), refusals=gathered(refusal))

        if __name__ == "__main__":
            os.dup2(1, 2)  # where the daemon logs
            mp.spawn(rank, nprocs=2)
    """
    output = run_script(tmp_path, script(source), timeout=400, **loopback())
    (found,) = reports(output)
    assert_shared_once(found["seen"], 21)
    assert_one_daemon(found["seen"])
    assert "rank 1 has seed=1, but rank 0 has seed=0" in found["refusals"][1]
    assert output.count("only rank 0 of 2 is reading Numbers") == 1


def assert_shared_once(ranks, length):
    assert len(ranks) == 2 and all(ranks)
    assert sorted(index for rank in ranks for index, _ in rank) == list(range(length))


def assert_one_daemon(ranks):
    assert len({daemon for rank in ranks for _, daemon in rank}) == 1


def test_lightning_shards_exactly_once(tmp_path):
    pytest.importorskip("lightning")
    source = """
        import lightning
        from torch.utils import data

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(1))
                self.seen = {}
            def train_dataloader(self):
                numbers = Numbers(24)
                return {
                    "injected": DataLoader(numbers, 4, shuffle=True, num_workers=1),
                    "own": DataLoader(numbers, 4, sampler=data.DistributedSampler(numbers)),
                    "wrapped": DataLoader(numbers, 4, sampler=list(range(24))),
                    "plain": Loader(numbers, 4, shuffle=True, output="torch"),
                }
            def note(self, name, batch):
                rows = self.seen.setdefault(f"{name} {self.current_epoch}", [])
                rows += torch.stack(list(batch), 1).tolist()
            def training_step(self, batches):
                for name, batch in batches.items():
                    self.note(name, batch)
                return self.weight.sum()
            def validation_step(self, batch):
                self.note("held-out", batch)
            def predict_step(self, batch):
                self.note("predicted", batch)
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        torch.manual_seed(int(os.environ.get("LOCAL_RANK", 0)))
        model = Model()
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, max_epochs=2, num_sanity_val_steps=0, logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(model, val_dataloaders=DataLoader(Numbers(24), 5))
        trainer.predict(model, DataLoader(Numbers(24), 5))
        report(**{name: gathered(rows) for name, rows in model.seen.items()})
    """
    (found,) = reports(run_script(tmp_path, script(source), timeout=500, **loopback()))
    assert len(found) == 11
    for ranks in found.values():
        assert_shared_once(ranks, 24)
    assert_one_daemon(found["plain 0"])
    for name in ("injected", "own", "wrapped", "plain"):
        assert found[f"{name} 0"] != found[f"{name} 1"]


def test_accelerate_shards_exactly_once(tmp_path):
    pytest.importorskip("accelerate")
    source = """
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        torch.manual_seed(accelerator.process_index)

        def epoch(loader):
            gather = accelerator.gather_for_metrics
            return [row for batch in loader for row in gather(torch.stack(batch, 1)).tolist()]

        loader = accelerator.prepare(DataLoader(Numbers(21), 4, shuffle=True))
        by_torch = epoch(loader)
        theirs = loader.base_dataloader
        loader.base_dataloader = DataLoader(
            theirs.dataset, batch_sampler=theirs.batch_sampler, collate_fn=theirs.collate_fn,
            num_workers=theirs.num_workers,
        )
        epochs = [by_torch, epoch(loader), epoch(loader)]
        report(epochs=epochs, stats=loader.base_dataloader.stats())
        dist.barrier()
        dist.destroy_process_group()
    """
    (tmp_path / "script.py").write_text(script(source))
    (found,) = reports(torchrun(tmp_path, 2, "script.py"))
    orders = [[index for index, _ in epoch] for epoch in found["epochs"]]
    assert all(sorted(order) == list(range(21)) for order in orders) and orders[1] != orders[2]
    assert found["stats"]["batches"] == 6
