"""CSV and TSV, as spreadsheets save them."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from flowjax.data.columns import folded
from flowjax.data.rows import Row
from flowjax.errors import DataError

_DELIMITERS = ",;\t|"
_HEADER_LINES = 50


class Header(NamedTuple):
    line: int  # from 0
    delimiter: str
    names: list[str]
    spaced: bool  # typed with a space after each delimiter


def find_header(path: Path, known: Collection[str]) -> Header | None:
    """The first of the opening lines, and the delimiter, that give the most `known` columns."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = list(islice(iter(lambda: file.readline(1 << 16), ""), _HEADER_LINES))
    options = [
        Header(
            number,
            delimiter,
            next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []),
            f"{delimiter} " in line,
        )
        for number, line in enumerate(lines)
        if not line.lstrip().startswith(("{", "["))
        for delimiter in _DELIMITERS
    ]

    def fit(header: Header) -> int:
        return len({folded(name) for name in header.names}.intersection(known))

    best = max(options, key=fit, default=None)
    return best if best and fit(best) else None


def delimited_records(path: Path, header: Header) -> Iterator[Row]:
    """Every cell stays the text that it is, so that "007" and "NA" pass through unchanged."""
    names = [name.strip() or f"column_{index}" for index, name in enumerate(header.names, 1)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{path}, line {header.line + 1}: the column {twice[0]!r} appears twice.")
    named = max(index for index, name in enumerate(header.names, 1) if name.strip())
    # The module's own limit of 128 KB would refuse a long context; the model's limit rules instead.
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))

    with path.open(encoding="utf-8-sig", newline="") as file:
        line = first = header.line + 2
        reader = csv.reader(
            islice(file, header.line + 1, None),
            delimiter=header.delimiter,
            strict=True,
            skipinitialspace=header.spaced,
        )
        try:
            for cells in reader:
                if any(map(str.strip, cells)) and cells != header.names:
                    if len(cells) < named or any(map(str.strip, cells[len(names) :])):
                        raise DataError(
                            f"{path}, line {line}: {len(cells)} cells under {len(names)} columns. "
                            f"Text that holds {header.delimiter!r} or a line break needs quotes."
                        )
                    given = zip(names, header.names, cells, strict=False)
                    yield {name: cell for name, title, cell in given if cell or title.strip()}
                line = first + reader.line_num
        except csv.Error as error:
            raise DataError(f"{path}, line {line}: its quotes do not pair up ({error}).") from error
