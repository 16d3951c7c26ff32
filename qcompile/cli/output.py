"""Print a command's result on stdout, as JSON or as a table."""

import json
from collections.abc import Iterable, Mapping, Sequence


def print_json(result: Mapping[str, object]) -> None:
    """Print `result`, with null for NaN and infinity, which JSON lacks."""
    print(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None), indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a column of names, then columns of figures. No cell is cut to fit the terminal."""
    from rich.console import Console
    from rich.table import Table

    table = Table(header[0], box=None, pad_edge=False)
    for title in header[1:]:
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=1000, markup=False, emoji=False, highlight=False).print(table)
