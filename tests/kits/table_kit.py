"""Each kind of table behind one face, with its own library or driver as the oracle."""

import datetime as dt
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import deltalake
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog import load_catalog
from pyiceberg.io.pyarrow import _dataframe_to_data_files  # noqa: PLC2701

import cascade_dagster as cd


class Parquet:
    def __init__(self, folder):
        self.path = f"{folder}/t"

    def sink(self, pipe, mode="replace", **options):
        return pipe.write_parquet(self.path, mode, **options)

    def read(self):
        return cd.read_parquet(self.path)

    def rows(self):
        return pl.read_parquet(self.path).to_arrow()

    def files(self):
        return set(pl.scan_parquet(self.path, include_file_paths="file").collect()["file"])

    def marks(self):
        """Gives what `rows_written_since` needs to know of the table as it is now."""
        return self.files()

    def rows_written_since(self, marks):
        return sum(pq.read_metadata(path.removeprefix("file://")).num_rows for path in self.files() - marks)


class Delta(Parquet):
    def sink(self, pipe, mode="replace", **options):
        return pipe.write_delta(self.path, mode, **options)

    def read(self):
        return cd.read_delta(self.path)

    def rows(self):
        return pa.table(deltalake.DeltaTable(self.path).scan())

    def files(self):
        return set(deltalake.DeltaTable(self.path).file_uris())

    def append(self, rows):
        deltalake.write_deltalake(self.path, rows, mode="append")

    def delete(self, condition):
        deltalake.DeltaTable(self.path).delete(condition)

    def compact(self):
        deltalake.DeltaTable(self.path).optimize.compact()

    def vacuum(self):
        deltalake.DeltaTable(self.path).vacuum(0, dry_run=False, enforce_retention_duration=False)


class Iceberg(Parquet):
    def __init__(self, folder, **more):
        self.properties = {"uri": f"sqlite:///{folder}/catalog.db", "warehouse": f"file://{folder}/lake", **more}
        self.catalog = load_catalog(**self.properties)

    def sink(self, pipe, mode="replace", **options):
        return pipe.write_iceberg("shop.t", catalog=self.properties, mode=mode, **options)

    def read(self):
        return cd.read_iceberg("shop.t", catalog=self.properties)

    @property
    def table(self):
        return self.catalog.load_table("shop.t")

    def rows(self):
        return self.table.scan().to_arrow()

    def files(self):
        return {task.file.file_path for task in self.table.scan().plan_files()}

    def append(self, rows):
        self.catalog.create_namespace_if_not_exists("shop")
        self.catalog.create_table_if_not_exists("shop.t", rows.schema).append(rows)

    def delete(self, condition):
        self.table.delete(condition)

    def compact(self):
        """Commits what Spark's rewrite_data_files does. PyIceberg writes the manifests, but has no such operation."""
        table = self.table
        with table.transaction() as transaction, transaction.update_snapshot().overwrite() as rewrite:
            for task in table.scan().plan_files():
                rewrite.delete_data_file(task.file)
            for file in _dataframe_to_data_files(table.metadata, self.rows(), table.io):
                rewrite.append_data_file(file)
        path = Path(self.table.metadata_location.removeprefix("file://"))
        metadata = json.loads(path.read_text())
        metadata["snapshots"][-1]["summary"]["operation"] = "replace"
        path.write_text(json.dumps(metadata))

    def vacuum(self):
        table = self.table
        table.maintenance.expire_snapshots().older_than(dt.datetime.now(dt.UTC) + dt.timedelta(1)).commit()
        in_use = self.files()
        for path in Path(table.location().removeprefix("file://")).rglob("*.parquet"):
            if f"file://{path}" not in in_use:
                path.unlink()


class Sqlite:
    def __init__(self, folder):
        self.path, self.uri = f"{folder}/t.db", f"sqlite:///{folder}/t.db"

    def sink(self, pipe, mode="replace", **options):
        return pipe.write_database("t", uri=self.uri, mode=mode, **options)

    def read(self):
        return cd.read_database("select * from t", uri=self.uri)

    def run(self, script):
        with closing(sqlite3.connect(self.path)) as connection:
            connection.executescript(script)

    def query(self, sql):
        with closing(sqlite3.connect(self.path)) as connection:
            return connection.execute(sql).fetchall()

    def marks(self):
        """From here on, triggers count the rows that are written."""
        self.run(
            "create table if not exists written (n);"
            "create trigger if not exists inserted after insert on t begin insert into written values (1); end;"
            "create trigger if not exists updated after update on t begin insert into written values (1); end;"
        )
        return self.rows_written_since(0)

    def rows_written_since(self, marks):
        return self.query("select count(*) from written")[0][0] - marks

    def columns(self):
        return [name for (name,) in self.query("select name from pragma_table_info('t')")]

    def rows(self):
        return self.query(f"select {', '.join(name for name in self.columns() if name != 'cascade_partition')} from t")
