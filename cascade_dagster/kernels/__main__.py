"""`python -m cascade_dagster.kernels` compiles the kernels for this machine, so that no run has to wait for that."""

from cascade_dagster.kernels.native import fill_cache

if __name__ == "__main__":
    fill_cache()
