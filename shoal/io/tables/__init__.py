"""JSONL, CSV and Parquet files, a row at a time, as people really save them."""

from shoal.io.tables.lines import BadLine
from shoal.io.tables.reading import Table
from shoal.io.tables.record import ParquetRecord, Record, fold, is_blank
from shoal.io.tables.writing import ColumnTypes, write_table

__all__ = [
    "BadLine",
    "ColumnTypes",
    "ParquetRecord",
    "Record",
    "Table",
    "fold",
    "is_blank",
    "write_table",
]
