"""The cache's size limit, and what a compilation leaves in memory."""

import gc
import os
import time
import weakref

import numpy as np
import pytest
from mindspore import Tensor, nn

import msrl
from msrl.engine.c.build import build
from msrl.engine.cache_folder import cache_folder, size_limit
from msrl.errors import UsageError


def test_what_was_used_least_recently_goes(tmp_path, monkeypatch):
    monkeypatch.setenv("MSRL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("MSRL_CACHE_MB", "1")
    sources = [f"char padding[400000] = {{{k}}};" for k in (1, 2, 3)]
    oldest, unused = map(build, sources[:2])
    (mine := cache_folder() / "notes.txt").write_text("not an entry")
    for file in cache_folder().iterdir():
        os.utime(file, (0, time.time() - (200 if file.stem == oldest.stem else 100)))
    build(sources[0])
    newest = build(sources[2])
    assert oldest.exists() and newest.exists() and mine.exists()
    assert list(cache_folder().glob(f"{unused.stem}*")) == []
    assert build(sources[1]).exists()


def test_the_limit_is_a_number(monkeypatch):
    monkeypatch.setenv("MSRL_CACHE_MB", "1GB")
    with pytest.raises(UsageError, match="MSRL_CACHE_MB must be a whole number of MiB"):
        size_limit()


def test_a_recording_does_not_keep_its_cell():
    class Branching(nn.Cell):
        @msrl.jit
        def run(self, x):
            row = x[0]
            if row.sum() > 0:
                row = row.reshape(-1) * 2
            return row

    cell = Branching()
    assert cell.run(Tensor(np.ones((2, 2), np.float32))).asnumpy().tolist() == [2, 2]
    reference = weakref.ref(cell)
    del cell
    gc.collect()
    assert reference() is None
