import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # or idle threads spin against the other worker's tests
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """Give the folder of real survey files, which are read in place."""
    folder = Path(os.environ.get("SKYSCAT_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the real data are absent")
    return folder


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """Keep unfinished work out of the user's cache folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
