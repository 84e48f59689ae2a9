"""Amounts, as people read them."""

MIB = 1 << 20
GIB = 1 << 30


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_gib(size_bytes: float) -> str:
    return f"{size_bytes / GIB:,.{1 if size_bytes >= 10 * GIB else 2}f} GiB"


def format_clock(seconds: float) -> str:
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{whole_seconds:02}"


def format_roughly(seconds: float) -> str:
    """To two figures, in the unit that suits it."""
    units = (("days", 86_400, 2), ("hours", 3600, 2), ("minutes", 60, 2))
    name, unit_seconds = next(((name, size) for name, size, least in units if seconds >= least * size), ("seconds", 1))
    return f"{float(f'{seconds / unit_seconds:.2g}'):g} {name}"
