"""Parquet."""

from collections.abc import Iterator
from pathlib import Path

from flowjax.data.rows import Row
from flowjax.errors import DataError

MAGIC = b"PAR1"


def parquet_records(path: Path) -> Iterator[Row]:
    import pyarrow  # slow to import
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(batch_size=1024):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OverflowError) as error:
        raise DataError(f"{path} is not readable Parquet: {error}") from error
