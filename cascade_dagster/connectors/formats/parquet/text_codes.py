"""Numbers the texts of a scanned column, so that a grouping by it neither spells out nor hashes each row's text."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import polars as pl

from cascade_dagster.columns.frames import MIB
from cascade_dagster.connectors.formats.parquet.encoded_columns import EncodedColumn
from cascade_dagster.kernels.key_table import KeyTable
from cascade_dagster.kernels.native import Integers

CODE_TYPE = pl.Int64()

_MAX_TABLE_BYTES = 2 * MIB


class TextCodes:
    """Gives a text the same code in all the splits of a scan, until it is cleared. Null has a code too.

    No code is ever given to a second text, so rows with equal codes always have equal texts.
    """

    def __init__(self, dtype: pl.DataType) -> None:
        self._dtype = dtype
        self._table = KeyTable([dtype])
        self._first_code = 0

    @property
    def is_full(self) -> bool:
        return len(self._table) > 0 and self._table.bytes > _MAX_TABLE_BYTES

    def clear(self) -> None:
        """From now on, the earlier codes cannot be turned back into texts."""
        self._first_code += len(self._table)
        self._table = KeyTable([self._dtype])

    def of_texts(self, texts: pl.Series) -> pl.Series:
        return pl.Series(texts.name, self._codes(texts))

    def of_encoded(self, column: EncodedColumn) -> pl.Series:
        """Only the values of the column's dictionaries are looked up."""
        if not column.repeats_values:
            return self.of_texts(column.decoded())
        table = self._codes(column.values())
        codes = replace(column, dtype=CODE_TYPE, table=table, table_bytes=table.itemsize)
        return replace(codes, may_have_nulls=False, long_texts=()).decoded()

    def texts_of(self, codes: pl.Series) -> pl.Series:
        (texts,), _ = self._table.contents(slice(None))
        return texts.gather(codes - self._first_code)

    def _codes(self, texts: pl.Series) -> Integers:
        return self._table.insert([texts]).numbers.astype(np.int64) + self._first_code
