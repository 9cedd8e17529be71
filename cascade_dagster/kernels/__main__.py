"""Compiles the kernels for this machine, so that no run has to wait for that."""

import argparse

from cascade_dagster.kernels import native

if __name__ == "__main__":
    argparse.ArgumentParser("python -m cascade_dagster.kernels", description=__doc__).parse_args()
    if native.cache_folder() is None:
        raise SystemExit("No folder can keep the kernels. Set NUMBA_CACHE_DIR to one that only you can write to.")
    native.fill_cache()
    print(f"The kernels are in {native.cache_folder()}")
