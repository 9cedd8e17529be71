"""Hands a flow's outputs to plain assets, and stores theirs for flows."""

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

import dagster as dg
import polars as pl

from cascade_dagster.columns.frames import has_objects, require_columns
from cascade_dagster.columns.tables import as_pandas
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.files import commits
from cascade_dagster.connectors.files.datasets import open_versions, read_whole
from cascade_dagster.connectors.files.history import History
from cascade_dagster.connectors.manifests import Version, Writer
from cascade_dagster.driver.engine import Engine
from cascade_dagster.driver.ops.requests import TablePart, sources_of
from cascade_dagster.driver.run_options import RunOptions
from cascade_dagster.driver.snapshots import read_source
from cascade_dagster.orchestration import internals
from cascade_dagster.orchestration.locations import Asset
from cascade_dagster.orchestration.pages import metadata
from cascade_dagster.orchestration.pages.branches import difference_from_parent
from cascade_dagster.orchestration.resources import CascadeResource
from cascade_dagster.orchestration.storages import STORAGE, StorageEvents
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.pipes.sources import from_table


class CascadeIOManager(dg.ConfigurableIOManager):
    """Gives an input as its annotation asks: a pandas or Polars frame, a `LazyFrame`, or by default an Arrow table.

    An annotation of `Path` gives the folder. Several partitions come as one table, or by key for a `dict`. The input's
    metadata can pick `columns`, and `allow_missing_partitions`. A plain asset that uses this IO manager can return any
    of those tables.
    """

    cascade: dg.ResourceDependency[CascadeResource]

    def _engine(self, context: dg.InputContext | dg.OutputContext) -> Engine:
        return self.cascade.engine_with(internals.settings_of_run(context, "cascade"))

    def handle_output(self, context: dg.OutputContext, obj: Any) -> None:
        keys = list(map(str, context.asset_partition_keys)) if context.has_asset_partitions else [None]
        if not context.has_asset_key or len(keys) > 1:
            raise CascadeError("CascadeIOManager stores the table of one asset, for one partition at a time")
        flow = Flow("output", {"output": from_table(obj)})
        options = RunOptions(partition_key=keys[0], asset_key=tuple(context.asset_key.path))
        engine, key = self._engine(context), keys[0]
        instance = internals.instance_of(context)
        if instance:
            StorageEvents(instance, engine.storage.root).note_run(context.run_id)
        stored = engine.run_as(Writer(uuid.uuid4().hex), "", flow, options, context.log).outputs["output"]
        asset = instance and Asset(engine, instance, context.asset_key, {}, None)
        difference = difference_from_parent(asset, stored.path, key, stored) if asset else {}
        context.add_output_metadata(
            {
                **difference,
                **metadata.output_metadata(stored, partition_key=key),
                STORAGE: engine.storage.root,
            }
        )

    def load_input(self, context: dg.InputContext) -> Any:
        engine = self._engine(context)
        wanted = context.dagster_type.typing_type
        options = context.definition_metadata or {}
        columns = options.get("columns")
        parts = _stored_parts(context, engine, allow_missing=bool(options.get("allow_missing_partitions")))
        if get_origin(wanted) is dict:
            _, value_type = get_args(wanted)
            return {key: _load(engine, [part], value_type, columns) for key, part in parts.items()}
        return _load(engine, list(parts.values()), wanted, columns) if parts else None


def _stored_parts(
    context: dg.InputContext, engine: Engine, *, allow_missing: bool
) -> dict[str | None, Version | TablePart]:
    """Returns the input's partitions by key. An asset without partitions has one, under None."""
    definition = (context.upstream_output and context.upstream_output.definition_metadata) or {}
    partitions = context.asset_partitions_def if context.has_asset_partitions else None
    asset = Asset(engine, context.instance, context.asset_key, definition, partitions)
    with dg.partition_loading_context(dynamic_partitions_store=context.instance):
        keys: Sequence[str | None] = context.asset_partition_keys if partitions else [None]
    asset.prefetch([key and str(key) for key in keys])
    parts = {}
    for key in keys:
        part = asset.stored(key and str(key))
        if part:
            parts[key] = part
        elif key is not None and allow_missing:
            context.log.warning(f"{asset.describe(key)} has no stored output, and is left out")
        else:
            raise CascadeError(f"{asset.describe(key)} has no stored output; materialize it first")
    return parts


def _load(engine: Engine, parts: list[Version | TablePart], wanted: Any, columns: list[str] | None) -> Any:
    wanted = next((member for member in get_args(wanted) if member is not type(None)), wanted)  # As in `X | None`.
    if wanted in (Path, str) and len(parts) == 1:
        return _as_path(parts[0], wanted)
    tables = sources_of(part for part in parts if isinstance(part, TablePart))
    if tables:
        frames = (read_source(table, engine.storage.store.scratch, columns) for table in tables)
        return _as_wanted(pl.concat(frames, how="diagonal"), wanted)
    dataset = open_versions([part for part in parts if isinstance(part, Version)])
    columns = columns or list(dataset.schema)
    require_columns(dataset.schema, columns)
    if any(has_objects(dataset.schema[name]) for name in columns):
        for file, meanings in dataset.tokens():
            engine.settings.tokens.check_stored(meanings, file)
    lazy = dataset.lazy(columns) if wanted is pl.LazyFrame else None
    if lazy is not None:
        return lazy.select(columns)
    if _is_dataset(wanted) and columns == list(dataset.schema) and dataset.lazy(columns) is not None:
        return _arrow_dataset([member.file.entry.path for member in dataset.members])
    return _as_wanted(read_whole(dataset, columns), wanted)


def _as_path(part: Version | TablePart, wanted: Any) -> Any:
    if wanted is Path and filesystem.is_remote(part.path):
        raise CascadeError("a Path cannot hold a URI such as s3://; annotate the input as str")
    if isinstance(part, Version):
        whole = commits.peek_state(History.of(part.path)).version
        if whole and _partition_keys(whole) - _partition_keys(part):
            raise CascadeError(
                f"{part.path} holds other partitions' rows too; annotate the input as a frame or a LazyFrame, or put "
                "{partition_key} in the sink's path"
            )
    return wanted(part.path)


def _partition_keys(version: Version) -> set[str | None]:
    return {write.partition_key for write in version.manifest.writes if write.files}


def _is_dataset(wanted: Any) -> bool:
    """Goes by the name, since importing pyarrow.dataset is slow."""
    return getattr(wanted, "__name__", "") == "Dataset"


def _arrow_dataset(source: Any) -> Any:
    import pyarrow.dataset

    return pyarrow.dataset.dataset(source)


def _as_wanted(frame: pl.DataFrame, wanted: Any) -> Any:
    if _is_dataset(wanted):
        return _arrow_dataset(frame.to_arrow())
    if wanted in (pl.DataFrame, pl.LazyFrame):
        return frame if wanted is pl.DataFrame else frame.lazy()
    return as_pandas(frame) if getattr(wanted, "__module__", "").startswith("pandas") else frame.to_arrow()
