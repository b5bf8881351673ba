import os
import re
from contextlib import closing
from pathlib import Path

import pytest

from horizon import Trainer
from horizon.store import huge_pages
from tests.dp.cases import Case, arguments
from tests.helpers import random_rows, tiny_config


def test_an_aligned_mapping_is_the_file_and_goes_with_its_last_view():
    def mappings():
        return Path("/proc/self/maps").read_text().count("memfd:aligned")

    with os.fdopen(os.memfd_create("aligned"), "r+b") as file:
        file.truncate(size := huge_pages.HUGE_PAGE_BYTES + 5)
        whole = huge_pages.map_aligned(file.fileno(), size)
        whole[-1] = 7
        assert file.read()[-2:] == b"\0\7" and len(whole) == size
    assert whole.data_ptr() % huge_pages.HUGE_PAGE_BYTES == 0
    assert whole.untyped_storage().data_ptr() == whole.data_ptr()
    view = whole[-1:]
    del whole
    assert mappings() == 1 and view.item() == 7
    del view
    assert mappings() == 0


def huge_part_of_store(folder, refused):
    config = tiny_config("llama", hidden_size=256, intermediate_size=2048, num_hidden_layers=4)
    if refused:
        huge_pages._setting = lambda name: "never"
    with closing(Trainer(config, arguments(Case(steps=1), folder), train_dataset=random_rows(4))) as trainer:
        trainer.train()
        mapped_kib = re.search(r"ShmemPmdMapped:\s+(\d+)", Path("/proc/self/smaps_rollup").read_text())
        return int(mapped_kib[1] if mapped_kib else 0) * 1024 / trainer._load().store.layout.host_bytes


def kernel_merges_pages():
    with os.fdopen(os.memfd_create("probe"), "r+b") as file:
        file.truncate(huge_pages.HUGE_PAGE_BYTES)
        whole = huge_pages.map_aligned(file.fileno(), huge_pages.HUGE_PAGE_BYTES)
    whole[0] = 1
    return not huge_pages._libc().madvise(whole.data_ptr(), len(whole), huge_pages._MADV_COLLAPSE)


def test_the_shared_store_is_on_huge_pages(forks, tmp_path):
    if not kernel_merges_pages() or huge_pages._setting("enabled") == "never":
        pytest.skip("this kernel gives no huge pages")
    outcome = forks.run(huge_part_of_store, 2, tmp_path, False)
    assert min(outcome.results) > 0.4, outcome.outputs
    assert "huge pages" not in outcome.outputs[0]


def test_a_store_without_them_draws_a_warning(forks, tmp_path):
    outcome = forks.run(huge_part_of_store, 2, tmp_path, True)
    assert outcome.statuses == [0, 0], outcome.outputs
    assert [output.count("store 0 of") for output in outcome.outputs] == [1, 0]
