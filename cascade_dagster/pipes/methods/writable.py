"""The methods that end a pipe in a sink."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

from cascade_dagster.connectors.formats.base import WritableFormat
from cascade_dagster.connectors.formats.csv.format import Csv
from cascade_dagster.connectors.formats.csv.separators import check_separator
from cascade_dagster.connectors.formats.json.format import Ndjson
from cascade_dagster.connectors.formats.parquet.format import Parquet
from cascade_dagster.logical.nodes import Node
from cascade_dagster.pipes import sinks
from cascade_dagster.pipes.arguments import Columns, stage
from cascade_dagster.pipes.methods.polars_hints import explains_unknown_options
from cascade_dagster.pipes.params import written_path
from cascade_dagster.pipes.sinks import Sink, SinkNames

Path = str | os.PathLike[str]
TextMode = Literal["replace", "keep", "append", "replace_partitions"]
DatabaseMode = Literal["replace", "keep", "append", "merge"]
Mode = Literal["replace", "keep", "append", "replace_partitions", "merge"]


@dataclass(frozen=True, eq=False, repr=False)
class Writable:
    node: Node

    def write(
        self,
        format: WritableFormat,
        path: Path | None = None,
        mode: Mode = "replace",
        *,
        partition_by: Columns = (),
        evolve: bool = False,
        formerly: SinkNames = (),
        beside: SinkNames = (),
    ) -> Sink:
        """A sink in a format that has no method of its own. See `write_parquet`."""
        return sinks.file_sink(
            self.node, format, path, sinks.Options(mode, partition_by, evolve, formerly=formerly, beside=beside)
        )

    @explains_unknown_options
    def write_parquet(
        self,
        path: Path | None = None,
        mode: Mode = "replace",
        *,
        partition_by: Columns = (),
        bucket_by: tuple[str, int] | None = None,
        evolve: bool = False,
        on: Columns | None = None,
        delete: pl.Expr | bool | None = None,
        formerly: SinkNames = (),
        beside: SinkNames = (),
    ) -> Sink:
        """A sink for a folder of Parquet files: at `path`, or else under the engine's storage.

        `mode` is "replace", "append", "replace_partitions", or "keep", which refuses to touch an existing output. With
        `evolve`, new rows may add columns to those that stay, or widen them. A path that ends in the format's suffix
        is one file, when it is replaced without `partition_by` or `bucket_by`.

        With "merge", a new row replaces the stored rows with its key `on`, or is added. One for which the expression
        `delete` is true only removes them.

        Under a partition key, an append replaces what the same sink appended before. `formerly` gives the names, as
        "flow/output", that this sink used to have, and `beside` those of other sinks that append to the same table.
        """
        options = sinks.Options(mode, partition_by, evolve, on, delete, formerly, beside)
        return sinks.file_sink(self.node, Parquet(), path, options, bucket_by)

    def write_delta(
        self,
        path: Path | None = None,
        mode: Mode = "replace",
        *,
        partition_by: Columns = (),
        bucket_by: None = None,
        evolve: bool = False,
        on: Columns | None = None,
        delete: pl.Expr | bool | None = None,
        formerly: SinkNames = (),
        beside: SinkNames = (),
        partition_column: str | None = None,
    ) -> Sink:
        """A sink for a Delta table, which is made if need be. The options are those of `write_parquet`, but buckets.

        `partition_column` is the one of the table's partition columns that holds a row's Dagster partition key, or a
        time within it. By that column, a partition also replaces rows that other programs wrote.
        """
        options = sinks.Options(mode, partition_by, evolve, on, delete, formerly, beside)
        return sinks.delta_sink(self.node, path, options, bucket_by, partition_column)

    def write_iceberg(
        self,
        table: str,
        catalog: str | Mapping[str, Any] | None = None,
        mode: Mode = "replace",
        *,
        partition_by: Columns = (),
        evolve: bool = False,
        on: Columns | None = None,
        delete: pl.Expr | bool | None = None,
        formerly: SinkNames = (),
        beside: SinkNames = (),
        partition_column: str | None = None,
    ) -> Sink:
        """A sink for the Iceberg table "namespace.name". See `read_iceberg` for `catalog`, and `write_delta`."""
        options = sinks.Options(mode, partition_by, evolve, on, delete, formerly, beside)
        return sinks.iceberg_sink(self.node, table, catalog, options, partition_column)

    def write_database(
        self,
        table: str,
        uri: str,
        mode: DatabaseMode = "replace",
        *,
        partition_by: Columns = (),
        evolve: bool = False,
        on: Columns | None = None,
        delete: pl.Expr | bool | None = None,
        formerly: SinkNames = (),
        beside: SinkNames = (),
    ) -> Sink:
        """A sink for a table in PostgreSQL or SQLite, changed in one transaction. See `read_database` for `uri`.

        `mode` is "replace", "append", "merge" or "keep", as in `write_parquet`. Under a Dagster partition,
        `partition_by` is the column that holds its key, or a time within it.
        """
        options = sinks.Options(mode, partition_by, evolve, on, delete, formerly, beside)
        return sinks.database_sink(self.node, table, uri, options)

    @explains_unknown_options
    def write_csv(
        self,
        path: Path | None = None,
        mode: TextMode = "replace",
        *,
        partition_by: Columns = (),
        separator: str | None = None,
        header: bool = True,
        evolve: bool = False,
        formerly: SinkNames = (),
        beside: SinkNames = (),
    ) -> Sink:
        """A sink for a folder of CSV files, with commas unless the path ends in `.tsv`. See `write_parquet`."""
        with stage("write_csv"):
            check_separator(separator)
        separator = separator or ("\t" if path and written_path(path).lower().endswith(".tsv") else ",")
        return self.write(
            Csv(separator=separator, header=header),
            path,
            mode,
            partition_by=partition_by,
            evolve=evolve,
            formerly=formerly,
            beside=beside,
        )

    def write_ndjson(
        self,
        path: Path | None = None,
        mode: TextMode = "replace",
        *,
        partition_by: Columns = (),
        evolve: bool = False,
        formerly: SinkNames = (),
        beside: SinkNames = (),
    ) -> Sink:
        """A sink for a folder of JSON Lines files. See `write_parquet`."""
        return self.write(
            Ndjson(), path, mode, partition_by=partition_by, evolve=evolve, formerly=formerly, beside=beside
        )
