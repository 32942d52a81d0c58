from collections.abc import Callable, Mapping, Sequence

version: str

def call(
    command: str, words: Sequence[bytes], texts: Mapping[str, str], progress: Callable[[bytes, int, int], object], /
) -> tuple[int, bytes, bytes, list[bytes]]:
    """The command's exit status, its error message, its JSON and its warnings."""
