"""A bar for a long pass over rows."""

from collections.abc import Iterable, Iterator, Sized

from tqdm import tqdm


def counted[T: Sized](chunks: Iterable[T], what: str, total: int | None = None) -> Iterator[T]:
    """The bar shows on a terminal, and only once the pass has taken a second."""
    style = {"unit": " rows", "unit_scale": True, "leave": False, "disable": None, "delay": 1}
    with tqdm(desc=what, total=total, **style) as bar:
        for chunk in chunks:
            yield chunk
            bar.update(len(chunk))
