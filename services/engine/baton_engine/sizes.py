"""Rounds sizes up, and spells them for people."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(size: int) -> int:
    """The first one that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def spell_bytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
