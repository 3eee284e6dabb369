"""What the pages share."""

import os
from pathlib import Path

DATA = Path(os.environ.get("SKYSCAT_DATA", Path(__file__).parents[3] / "shared" / "data"))


def row(*entries: object) -> None:
    print("|", " | ".join(map(str, entries)), "|", flush=True)
