"""The manual's examples run, and its links and names are real."""

import re

import numpy as np
import pytest

from dataserver_client import transforms
from support import manual
from support.scans import make_scan

EXAMPLES = [x for x in manual.examples() if not x.needs_torch and not x.needs_cluster]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    manual.write_files(folder := tmp_path_factory.mktemp("manual"))
    return folder


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_an_example_runs(example, folder):
    scan = make_scan()
    manual.run(
        example,
        folder,
        T=transforms,
        frames=scan["data"],
        positions=scan["position"],
        rank=1,
        update=lambda *arrays: None,
        all_weights=np.zeros(120),
        jitter=lambda image: image.rotate(3),
    )


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_every_flag_key_and_argument_is_in_the_manual():
    text = "".join(page.read_text() for page in manual.PAGES)
    surface = (manual.ROOT / "tests/compatibility/surface.txt").read_text()
    names = re.findall(
        r"(?:^setting |^config |^Loader\(|^Loader\.)([a-z_]+)|(--[\w-]+)", surface, re.M
    )
    missing = [n for pair in names for n in pair if n and not re.search(rf"[`.\[ ]{n}\b", text)]
    assert len(names) > 100 and not missing


def test_every_page_is_in_the_site_s_menu():
    menu = (manual.ROOT / "mkdocs.yml").read_text()
    assert not [page for page in manual.PAGES if f" {page.relative_to(manual.ROOT)}\n" not in menu]
