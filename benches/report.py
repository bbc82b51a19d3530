"""What the benchmarks print."""

import collections


class Tables(collections.defaultdict):
    """Cells by table, case and column, which print as Markdown. The tables that are named here come first."""

    def __init__(self, *titles: str) -> None:
        super().__init__(lambda: collections.defaultdict(dict))
        self.update({title: self[title] for title in titles})

    def __str__(self) -> str:
        lines = []
        for title, rows in self.items():
            columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
            lines += ["", title, "", f"| case | {' | '.join(columns)} |", "|" + "---|" * (len(columns) + 1)]
            lines += [f"| {name} | {' | '.join(cells.get(c, '') for c in columns)} |" for name, cells in rows.items()]
        return "\n".join(lines)
