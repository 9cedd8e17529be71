"""TPC's query texts and TPC-DS's generator, from packages that `make` installs into a folder of their own.

The texts are in extensions that load only into one older release of DuckDB, so that release is in the folder too.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

PACKAGES = Path(os.environ.get("TPC_PACKAGES", Path(__file__).resolve().parents[1] / "build" / "tpc"))

_PRINT_TEXTS = """
import duckdb, json, sys
connection = duckdb.connect(config={"autoinstall_known_extensions": False})
connection.load_extension(sys.argv[1])
print(json.dumps(connection.sql(f"select query from {sys.argv[2]}_queries() order by query_nr").fetchall()))
"""


def are_installed() -> bool:
    return (PACKAGES / "bin" / "tpcgen-cli").exists()


@cache
def query_texts(benchmark: str) -> dict[int, str]:
    """Returns the queries of "tpch" or "tpcds", by their numbers."""
    (extension,) = PACKAGES.glob(f"duckdb_extension_{benchmark}/**/{benchmark}.duckdb_extension")
    command = [sys.executable, "-c", _PRINT_TEXTS, str(extension), benchmark]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(PACKAGES)})
    return {number: text.strip().removesuffix(";") for number, (text,) in enumerate(json.loads(printed), 1)}


def generate(benchmark: str, scale: float, folder: Path) -> None:
    """Writes each table as a folder with one Parquet file."""
    command: list[str | Path] = [
        PACKAGES / "bin" / "tpcgen-cli",
        benchmark,
        "parquet",
        "-s",
        f"{scale:g}",
        "-o",
        folder,
    ]
    subprocess.run(command, check=True, capture_output=True)
    for file in list(folder.glob("*.parquet")):
        file.with_suffix("").mkdir()
        file.rename(file.with_suffix("") / "first.parquet")
