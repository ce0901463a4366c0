"""A verdict advises only settings that the loader has."""

import itertools
import re

from dataserver_client.stats import STAGES, LoaderSetup, report


def advised(setup):
    found = set()
    for stage, busy_s in itertools.product(STAGES, (0.1, 1.0)):
        verdict = report({stage: busy_s}, {}, 9, 9, 0.5, 1.0, setup)["verdict"]
        found |= set(re.findall(r'`([a-z_ -]+)`(?! in the daemon)|(shuffle="blocks")', verdict))
    return {"".join(groups) for groups in found}


def test_each_kind_of_loader_hears_only_of_its_own_settings():
    pack = {"dataserver pack", "dataserver pack --resize"}
    common = {"prefetch", "batch_size", 'shuffle="blocks"', *pack}
    assert advised(LoaderSetup()) == {*common, "workers", "pixel_cache", "readers"}
    assert advised(LoaderSetup(is_remote=True)) == common
    assert "pixel_cache" not in advised(LoaderSetup(has_python_dataset=True))
    assert "pixel_cache" not in advised(LoaderSetup(has_images=False))
    assert not advised(LoaderSetup(plans_batches=True)) & {"batch_size", 'shuffle="blocks"'}
    torchs = {"num_workers", "prefetch_factor", "batch_size"}
    assert advised(LoaderSetup(is_drop_in=True)) == {*torchs, "pixel_cache"}
    in_workers = LoaderSetup(is_drop_in=True, has_python_dataset=True)
    assert advised(in_workers) == {*torchs, "collate_fn"}
    assert "prefetch_factor" not in advised(in_workers._replace(has_workers=False))
