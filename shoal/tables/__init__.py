"""JSONL, CSV and Parquet files, a row at a time, as people really save them."""

from shoal.tables.reading import Table
from shoal.tables.record import Record, is_blank
from shoal.tables.writing import ColumnTypes, write_table

__all__ = ["ColumnTypes", "Record", "Table", "is_blank", "write_table"]
