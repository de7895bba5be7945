"""How every benchmark reports: in Markdown, so that its output can go into docs/performance.md."""


def heading(text):
    print(f"\n### {text}\n", flush=True)


def figure(text):
    """Reports a result that stands alone."""
    print(f"- {text}", flush=True)


class Table:
    """Prints each row as it comes, since the next may take minutes."""

    def __init__(self, *headings):
        self._width = len(headings)
        print()
        self.row(*headings)
        print("|---" * self._width + "|")

    def row(self, *cells):
        """Gives a float three decimals, and an integer its commas."""
        assert len(cells) == self._width, cells
        print("| " + " | ".join(map(_cell, cells)) + " |", flush=True)


def _cell(value):
    if isinstance(value, float):
        return f"{value:.3f}"
    return f"{value:,}" if isinstance(value, int) else str(value)
