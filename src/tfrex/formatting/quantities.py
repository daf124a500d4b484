"""Sizes and counts as text. This module imports nothing, so the command line can load it at start-up."""


def format_size(size: float) -> str:
    """Format `size` bytes in decimal units, such as "51.2 kB"."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.95 or unit == "TB":
            break
        size /= 1000
    return f"{size:,.0f} B" if unit == "B" else f"{size:,.1f} {unit}"


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 record" or "2,500 records"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_size_range(*sizes: float | None) -> str:
    """Return, for example, "48.0 kB to 61.3 kB", or one size if the bounds are equal."""
    return " to ".join(dict.fromkeys(format_size(size) for size in sizes if size is not None))
