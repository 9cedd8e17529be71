"""Example flows, a file each, as a user would write them."""

import os
from pathlib import Path

HOME = Path(os.environ.get("CASCADE_EXAMPLES", Path(__file__).resolve().parents[1]))
DATA = HOME / "data"
"""The examples' input files."""
OUT = HOME / "out"
"""The engine's storage."""
