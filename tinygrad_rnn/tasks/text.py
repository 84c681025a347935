"""A text file as character ids."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .checks import require_choice

ENCODING = "utf-8-sig"  # UTF-8, with or without a byte order mark
MIN_CHARACTERS = 20  # so that the tenth kept for validation holds a prediction
MAX_BYTES = 256 * 2**20
MAX_SYMBOLS = 20_000
SPLITS = ("interleaved", "tail")
MAX_SEGMENTS = 100

Ids = NDArray[np.integer[Any]]


def read_text(path: Path, encoding: str = ENCODING) -> str:
    """The text of a file, with every kind of line ending read as a newline."""
    size = path.stat().st_size
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file: pass one text file")
    if size > MAX_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, and the limit is {MAX_BYTES:,}")
    name = "UTF-8" if encoding == ENCODING else encoding
    advice = "Pass its encoding with --encoding, such as utf-16, cp1252 or shift_jis"
    try:
        text = path.read_text(encoding=encoding)
    except UnicodeError as error:
        raise ValueError(f"{path} is not {name} text. {advice}") from error
    except LookupError as error:
        raise ValueError(f"--encoding {encoding} is not a known text encoding") from error
    if "\0" in text:
        raise ValueError(f"{path} contains NUL characters, so it is not {name} text. {advice}")
    return text


class Vocabulary:
    """An ordered set of characters. A character's id is its index in `symbols`."""

    def __init__(self, symbols: str) -> None:
        if len(symbols) > MAX_SYMBOLS:
            raise ValueError(
                f"the text has {len(symbols):,} different characters, "
                f"and the limit is {MAX_SYMBOLS:,}"
            )
        self.symbols = symbols

    @classmethod
    def of(cls, text: str) -> "Vocabulary":
        """The characters of a text, by code point."""
        present = np.zeros(0x110000, bool)
        for _, points in _iterate_code_points(text):
            present[points] = True
        return cls("".join(map(chr, np.flatnonzero(present))))

    def __len__(self) -> int:
        return len(self.symbols)

    def encode(self, text: str) -> Ids:
        """The id of each character, (len(text),), in the smallest integers that hold them."""
        unknown_id, known_points = len(self), [ord(symbol) for symbol in self.symbols]
        table = np.full(
            max(known_points, default=0) + 2, unknown_id, np.min_scalar_type(unknown_id)
        )
        table[known_points] = np.arange(unknown_id)
        ids: Ids = np.empty_like(table, shape=len(text))
        for start, points in _iterate_code_points(text):
            ids[start : start + len(points)] = table.take(points, mode="clip")
        if ids.max(initial=0) == unknown_id:
            unseen = sorted(set(text) - set(self.symbols))
            unseen_text = ", ".join(map(repr, unseen[:10])) + ", …" * (len(unseen) > 10)
            known = "".join(s for s in self.symbols if not s.isalnum())[:60]
            raise ValueError(
                f"the vocabulary lacks {unseen_text}: use characters of the training text. "
                f"Besides letters and digits, it has {known!r}"
            )
        return ids


def _iterate_code_points(text: str, chunk_size: int = 2**20) -> Iterator[tuple[int, Ids]]:
    """Yield (start index, code points) in chunks, to bound the memory that UTF-32 needs."""
    for start in range(0, len(text), chunk_size):
        substring = text[start : start + chunk_size].encode("utf-32-le", "surrogatepass")
        yield start, np.frombuffer(substring, "<u4")


class Corpus:
    """A text as ids: about nine tenths in `training`, and the rest in `validation`.

    The "interleaved" `split` holds out blocks from all parts of the text, so that a sorted or
    chronological text is represented in both parts. "tail" holds out the last tenth.
    """

    def __init__(self, text: str, split: str = "interleaved") -> None:
        require_choice("split", split, SPLITS)
        if len(text) < MIN_CHARACTERS:
            raise ValueError(
                f"the text is too short: training needs at least {MIN_CHARACTERS} characters, "
                f"and it has {len(text)}"
            )
        self.vocabulary = Vocabulary.of(text)
        if len(self.vocabulary) < 2:
            raise ValueError(f"the text only repeats {text[0]!r}, so there is nothing to predict")
        ids = self.vocabulary.encode(text)
        boundaries = [len(ids) * 9 // 10] if split == "tail" else _find_block_boundaries(text)
        blocks = np.split(ids, boundaries)
        self.training, self.validation = np.concatenate(blocks[::2]), np.concatenate(blocks[1::2])
        digest = hashlib.sha256(ascii(self.vocabulary.symbols).encode())
        digest.update(ids.data)
        self.fingerprint = digest.hexdigest()


def _find_block_boundaries(text: str) -> list[int]:
    """The start and end index of each validation block: a tenth of each equal segment."""
    # Each boundary joins unrelated text, so a segment has at least 1,000 characters or 20 lines.
    segment_count = min(MAX_SEGMENTS, max(1, len(text) // 1000, text.count("\n") // 20))
    block_length = max(2, len(text) // (10 * segment_count))
    max_shift = (block_length - 1) // 2

    def align_boundary(index: int) -> int:
        """Move `index` to the start of the next line or word, if one is within `max_shift`."""
        for separator in "\n ":
            if (found := text.find(separator, index - 1, index + max_shift)) >= 0:
                return found + 1
        return index

    boundaries = []
    for segment in range(segment_count):
        # Golden-ratio offsets: a constant one would alias with a periodic text.
        offset = (segment * 618 % 1000) * (len(text) // segment_count - block_length) // 1000
        end = len(text) * (segment + 1) // segment_count - offset
        boundaries += [align_boundary(end - block_length), align_boundary(end)]
    return boundaries


def stretches(ids: Ids, rows: int, offset: int, length: int) -> Ids:
    """A batch of `rows` windows, (length, rows), from evenly spaced starts plus `offset`.

    Indices wrap around at the end of `ids`.
    """
    starts = np.arange(rows) * len(ids) // rows + offset
    return ids[(starts + np.arange(length)[:, None]) % len(ids)]
