"""Tables on disk."""

import os
import time

import numpy as np
import pytest

import skyscat
from skyscat.scattering import masking
from skyscat.scattering.geometry import base, store


@pytest.fixture(autouse=True)
def keep_everything(monkeypatch):
    monkeypatch.setattr(base, "LEAST_SECONDS", -1)
    monkeypatch.delenv("SKYSCAT_CACHE_GB", raising=False)
    base.clear_cache()
    yield
    base.clear_cache()


@pytest.fixture
def folder():
    return store.path_for(len, ()).parent


def counted():
    """Give a function with cached tables, and the list of its builds."""
    builds = []

    @base.cached
    def tables(size):
        builds.append(size)
        return np.arange(1000), None, 7

    def afresh(size):
        base.clear_cache()
        return tables(size)

    return afresh, builds


@pytest.mark.parametrize("mapped_from", [0, 2**30])
@pytest.mark.parametrize(("geometry", "shape"), [("healpix", (3072,)), ("2d", (30, 41))])
def test_a_transform_from_stored_tables_is_the_same_to_the_bit(monkeypatch, geometry, shape, mapped_from):
    random = np.random.default_rng(0)
    field, mask = random.lognormal(size=shape), random.random(shape) > 0.02
    scat = skyscat.ScatCov(geometry, nest=True if geometry == "healpix" else None)
    built = scat(field, mask=mask).flatten()
    base.clear_cache()
    monkeypatch.setattr(store, "_MAPPED_BYTES", mapped_from)
    monkeypatch.setattr(store, "write", lambda *_: pytest.fail("tables were built again"))
    np.testing.assert_array_equal(scat(field, mask=mask).flatten(), built)


@pytest.mark.parametrize("mapped_from", [0, 2**30])
def test_a_damaged_file_is_built_again(monkeypatch, folder, mapped_from):
    monkeypatch.setattr(store, "_MAPPED_BYTES", mapped_from)
    tables, builds = counted()
    tables(1)
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    places = [*range(0, len(whole), 61), len(whole) - 1]
    flipped = [whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :] for i in places]
    damaged = [*flipped, b"", whole[:50], whole[:-8], whole[:-3], whole[:4096] + bytes(len(whole) - 4096)]
    for content in damaged:
        path.write_bytes(content)
        assert tables(1)[0].tolist() == list(range(1000))
    assert tables(1)[1:] == (None, 7)
    assert len(builds) == 1 + len(damaged)


def test_other_code_and_arguments_without_a_full_text_read_no_file(monkeypatch):
    tables, builds = counted()
    tables(1)
    monkeypatch.setattr(store, "_SOURCE", "upgraded")
    for argument in (1, 1, len, len):
        tables(argument)
    assert builds == [1, 1, len, len]


def test_a_full_folder_loses_only_idle_files(monkeypatch, folder):
    monkeypatch.setenv("SKYSCAT_CACHE_GB", "0.00002")  # enough for two
    tables, builds = counted()
    for size in (1, 2, 3, 1, 2, 3):
        tables(size)
    assert builds == [1, 2, 3, 3]
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    for size in (1, 3, 1, 3, 2):
        tables(size)
    assert builds[4:] == [3, 2] and len(list(folder.iterdir())) == 2


def test_a_limit_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("SKYSCAT_CACHE_GB", "500M")
    with pytest.raises(skyscat.InputError, match="SKYSCAT_CACHE_GB must be a number"):
        counted()[0](1)


def test_a_folder_that_cannot_be_made_costs_only_time(folder):
    folder.parent.touch()
    tables, builds = counted()
    assert tables(1)[2] == tables(1)[2] == 7 and builds == [1, 1]


def test_mapped_tables_hardly_count_against_the_memory_of_the_cache(monkeypatch):
    monkeypatch.setattr(store, "_MAPPED_BYTES", 0)
    tables, _ = counted()
    built, mapped = tables(1), tables(1)
    assert base._size(built) == 8000 and base._size(mapped) < 200


def test_the_first_writer_wins():
    """Another node may have its file mapped by the time that a slower one has built the same tables."""
    path = store.path_for(len, ())
    store.write(path, (np.arange(10), "first"))
    store.write(path, (np.arange(10), "second"))
    assert store.read(path)[1] == "first" and list(path.parent.iterdir()) == [path]


def test_a_damaged_file_keeps_a_name_until_it_is_idle(folder):
    tables, _ = counted()
    tables(1)
    (path,) = folder.iterdir()
    path.write_bytes(path.read_bytes()[:-8])
    os.utime(path, (0, 0))
    with path.open("rb") as elsewhere:
        tables(1)
        assert os.fstat(elsewhere.fileno()).st_nlink == 1 and store.read(path)
        for file in folder.iterdir():
            os.utime(file, (0, 0))
        tables(2)
        assert os.fstat(elsewhere.fileno()).st_nlink == 0 and store.read(path)


def test_a_long_job_marks_its_files_again_so_that_no_version_removes_them(monkeypatch, folder):
    field = np.random.default_rng(0).lognormal(size=3072)
    mask, scat = np.arange(3072) > 40, skyscat.ScatCov(nest=True)
    masking._kept_patches.cache_clear()
    scat(field, mask=mask)
    files = set(folder.iterdir())
    for path in files:
        os.utime(path, (0, 0))
    for cache in (base._cache, masking._kept_patches.cache):
        cache.expire(time.monotonic() + store.LEASE_SECONDS)
    scat(field, mask=mask)
    for path in files:
        os.utime(path, (0, path.stat().st_mtime - 2 * store.LEASE_SECONDS))
    monkeypatch.setattr(store, "_SOURCE", "upgraded")
    monkeypatch.setattr(store, "GIGABYTES", 1e-9)
    counted()[0](1)
    assert files and set(folder.iterdir()) == files
