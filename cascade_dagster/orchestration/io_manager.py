"""Hands a flow's outputs to plain assets, and stores theirs for flows."""

from pathlib import Path
from typing import Any, get_args, get_origin

import dagster as dg
import polars as pl

from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import has_objects
from cascade_dagster.orchestration.locations import OUTPUT_PATH, locate
from cascade_dagster.orchestration.resources import CascadeResource
from cascade_dagster.orchestration.specs import table_schema
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.pipes.params import as_template
from cascade_dagster.pipes.sources import from_table
from cascade_dagster.storage import files
from cascade_dagster.storage.formats.parquet import Parquet
from cascade_dagster.storage.outputs import Stored
from cascade_dagster.tables import as_pandas


class CascadeIOManager(dg.ConfigurableIOManager):
    """Gives an input as its annotation asks: a pandas or Polars frame, a `LazyFrame`, or by default an Arrow table.

    An annotation of `Path` gives the folder. Several partitions come as one table, or by key for a `dict`. The input's
    `columns` metadata picks columns. A plain asset that uses this IO manager can return any of those tables.
    """

    cascade: dg.ResourceDependency[CascadeResource]

    def handle_output(self, context: dg.OutputContext, obj: Any) -> None:
        keys = context.asset_partition_keys if context.has_asset_partitions else [None]
        if not context.has_asset_key or len(keys) > 1:
            raise CascadeError("CascadeIOManager stores the table of one asset, for one partition at a time")
        engine, rows = self.cascade.engine, from_table(obj)
        path = engine.store.output_path(tuple(context.asset_key.path), keys[0])
        sink = rows.write_parquet(as_template(path))
        engine.run(Flow("output", {"output": sink}), partition_key=keys[0], log=context.log)
        schema, count = table_schema(rows.schema or {}), Stored(path).rows()
        context.add_output_metadata({OUTPUT_PATH: path, "dagster/row_count": count, "dagster/column_schema": schema})

    def load_input(self, context: dg.InputContext) -> Any:
        engine, wanted = self.cascade.engine, context.dagster_type.typing_type
        is_partitioned = context.has_asset_partitions
        definition = (context.upstream_output and context.upstream_output.definition_metadata) or {}
        partitions = context.asset_partitions_def if is_partitioned else None
        stored = {
            key: locate(engine, context.instance, context.asset_key, definition, partitions, key)
            or Stored(engine.store.output_path(tuple(context.asset_key.path), key))
            for key in (context.asset_partition_keys if is_partitioned else [None])
        }
        columns = (context.definition_metadata or {}).get("columns")
        if get_origin(wanted) is dict:
            return {key: self._load([each], get_args(wanted)[1], columns) for key, each in stored.items()}
        return self._load(list(stored.values()), wanted, columns) if stored else None

    def _load(self, stored: list[Stored], wanted: Any, columns: list[str] | None) -> Any:
        wanted = next((each for each in get_args(wanted) if each is not type(None)), wanted)
        stored = [each.resolved() for each in stored]
        if wanted in (Path, str) and len(stored) == 1:
            if wanted is Path and files.is_remote(stored[0].path):
                raise CascadeError("a Path cannot hold an s3:// URI; annotate the input as str")
            return wanted(stored[0].path)
        datasets = [each.open() for each in stored]
        members = [member for dataset in datasets for member in dataset.members]
        if any(has_objects(dtype) for name, dtype in datasets[0].schema.items() if name in (columns or [name])):
            tokens = self.cascade.engine.settings.tokens
            for member in members:
                tokens.check_stored(member.inspected.tokens, member.file.path)
        paths = [member.file.path for member in members]
        is_plain = all(m.folder_values is None and m.file.path.endswith(".parquet") for m in members)
        if wanted is pl.LazyFrame and is_plain:
            schema = {name: dtype for dataset in datasets for name, dtype in dataset.schema.items()}
            if (rows := Parquet().scan([member.inspected for member in members], schema)) is not None:
                return rows.select(columns or pl.all())
        frame = pl.concat([each.read(columns) for each in stored], how="diagonal_relaxed")
        if wanted in (pl.DataFrame, pl.LazyFrame):
            return frame if wanted is pl.DataFrame else frame.lazy()
        if getattr(wanted, "__module__", "").startswith("pandas"):
            return as_pandas(frame)
        if getattr(wanted, "__name__", "") == "Dataset":
            import pyarrow.dataset

            return pyarrow.dataset.dataset(paths if is_plain else frame.to_arrow())
        return frame.to_arrow()
