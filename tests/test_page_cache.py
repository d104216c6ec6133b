"""The plan for a job's memory, and the system's calls that carry it out, on real files."""

import ctypes
import mmap
import os
import sys
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from studio import mentions

from wansprint.doctor.files import describe_fit
from wansprint.util import pages as system
from wansprint.util.pages import Pages
from wansprint.weights.job_plan import Footprint, plan_job
from wansprint.weights.page_cache import PageCache, Schedule

pytestmark = pytest.mark.core

GIB = 1 << 30
WEIGHT = 16 << 20
CPU = torch.device("cpu")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="asks Linux which pages are in RAM")


def official(expert=13.3, encoder=4.3):
    return [Footprint(encoder * GIB, encoder * GIB, False), *[Footprint(expert * GIB, 13.3 * GIB)] * 2]


@pytest.mark.parametrize(
    ("models", "vram", "ram", "on_card", "reread"),
    [
        (official(), 10.9, 22, [0, 5.45, 5.45], [0, 0, 0]),
        (official(), 10.9, 19, [0, 5.45, 5.45], [3, 0, 0]),
        (official(), 6.9, 9, [0, 0.6, 0.6], [4.3, 12.7, 12.7]),
        (official(), 28, 6, [1.4, 13.3, 13.3], [0, 0, 0]),
        (official(26.6, 8.6), 10.9, 22, [0, 5.45, 5.45], [8.6, 11.4, 11.4]),
        (official()[:2], 10.9, 8, [0, 10.9], [0, 0]),
    ],
    ids=["16 GB card", "less RAM", "12 GB card and 16 GB PC", "32 GB card", "fp16 files", "one expert"],
)
def test_the_official_job_is_shared_as_the_sizes_allow(models, vram, ram, on_card, reread):
    shares = plan_job(models, vram * GIB, ram * GIB)
    assert [share.on_card / GIB for share in shares] == pytest.approx(on_card, abs=0.01)
    assert [share.reread / GIB for share in shares] == pytest.approx(reread, abs=0.01)


sizes = st.integers(1, 40 * GIB)


@given(st.lists(st.builds(Footprint, sizes, sizes, st.booleans()), max_size=5), sizes, sizes)
def test_no_plan_takes_more_than_there_is_or_leaves_a_byte_without_a_place(models, vram, ram):
    shares = plan_job(models, vram, ram)
    assert sum(share.on_card for share in shares) <= vram + 1
    assert sum(share.cached for share in shares) <= ram + len(shares)
    for model, share in zip(models, shares, strict=True):
        assert min(share) >= 0
        assert share.on_card * model.ratio + share.cached + share.reread == pytest.approx(model.in_file, abs=2)


@pytest.fixture
def weights(tmp_path):
    """Gives six mapped tensors, none of which is in RAM."""
    path = tmp_path / "weights"
    with path.open("wb") as file:
        file.write(bytes(range(256)) * (6 * WEIGHT // 256))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    tensors = torch.from_file(str(path), False, 6 * WEIGHT, dtype=torch.uint8).split(WEIGHT)
    if in_ram(tensors):
        pytest.skip("this file system keeps its files in RAM")
    return tensors


def in_ram(tensors):
    """Lists the tensors that are mostly there. The system reads a few MB beyond what it is asked for."""

    def share(tensor):
        flags = (ctypes.c_ubyte * (WEIGHT // mmap.PAGESIZE))()
        assert ctypes.CDLL(None).mincore(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(WEIGHT), flags) == 0
        return sum(flag & 1 for flag in flags) / len(flags)

    return [index for index, tensor in enumerate(tensors) if share(tensor) > 0.7]


def settles_at(expected, tensors):
    deadline = time.monotonic() + 30
    while in_ram(tensors) != expected and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.1)
    return in_ram(tensors) == expected


@on_linux
def test_it_reads_ahead_within_the_budget_and_evicts_all_but_the_kept(weights):
    pages = [Pages.of(tensor) for tensor in weights]
    cache = PageCache()
    cache.follow(Schedule(pages, 3 * WEIGHT, kept={pages[0]}, used_once=set(pages[:2])))
    assert settles_at([0, 1, 2], weights)
    cache.uploaded(weights[:3])
    assert settles_at([0, 2, 3], weights)
    cache.wait(cache.read(weights[5:]), CPU)
    assert in_ram(weights) == [0, 2, 3, 5]
    cache.uploaded(weights[5:])
    assert settles_at([0, 2, 3], weights)
    cache.follow(Schedule([pages[5], pages[3], pages[2]], 3 * WEIGHT, kept={pages[0]}))
    assert settles_at([0, 3, 5], weights)
    assert all(torch.equal(tensor[-256:], torch.arange(256, dtype=torch.uint8)) for tensor in weights)


@on_linux
def test_evicting_keeps_what_a_node_has_written_into_a_mapped_weight(weights):
    weights[1].fill_(7)
    Pages.of(weights[1]).evict()
    assert weights[1].eq(7).all()


def test_only_mapped_tensors_have_pages_and_those_do_not_hold_the_file(tmp_path):
    save_file({"weight": torch.ones(1 << 16)}, tmp_path / "file")
    tensor = load_file(tmp_path / "file")["weight"]
    pages = Pages.of(tensor.detach().view(256, 256))
    assert Pages.of(tensor.clone()) is None
    for advise in (pages.read, pages.trim, pages.evict):
        advise()
    assert pages.is_open and tensor.sum() == 1 << 16
    del tensor
    assert not pages.is_open


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 5000\nshmem 100\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert system.available_ram() == 600
    (tmp_path / "memory.max").write_text("max\n")
    assert system.available_ram() > 1 << 20


def test_the_doctors_verdict_follows_the_files_headers(tmp_path):
    expert, encoder = tmp_path / "expert.safetensors", tmp_path / "encoder.safetensors"
    save_file({"weight": torch.zeros(1000, 500, dtype=torch.float16)}, expert)
    save_file({"shared.weight": torch.zeros(1000, 500).half(), "weight": torch.zeros(100, 500).half()}, encoder)

    def verdict(vram, ram):
        return "\n".join(describe_fit([expert, expert], [encoder], [], vram, ram))

    assert mentions(verdict(0, 2.2e6), 3, "fit in RAM")
    assert mentions(verdict(0.5e6, 1.2e6), "fit, with a part")
    assert mentions(verdict(0.1e6, 1.2e6), "do not fit", "MiB from the disk")
