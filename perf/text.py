"""Files of compressible records, for the clients that read lines."""

import random
import string
from pathlib import Path

DISTINCT_BYTES = 4 << 20


def write_lines(file: Path, count: int, size: int, keys: int | None = None) -> Path:
    """Each is a key, a space and words, in `size` bytes. By default no key comes twice."""
    dice = random.Random(1)
    words = ["".join(dice.choices(string.ascii_lowercase, k=7)) for _ in range(1000)]
    text = "_".join(dice.choices(words, k=DISTINCT_BYTES // 8)).encode()
    length = size - len("0123456789 \n")
    values = [text[start : start + length] for start in range(0, len(text) - length, length)]
    with file.open("wb") as lines:
        lines.writelines(
            b"%010d %s\n" % (it % (keys or count), values[it % len(values)]) for it in range(count)
        )
    return file
