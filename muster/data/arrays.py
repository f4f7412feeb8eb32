"""Files of arrays: NumPy's `.npz`, and the IDX format of MNIST. Nothing is unpickled."""

from __future__ import annotations

import gzip
import math
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np

from muster.contracts import DataError

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def load_npz(path: Path) -> dict[str, np.ndarray]:
    """Every array in the file."""
    try:
        if not zipfile.is_zipfile(path):
            raise DataError(f"{path} is not an .npz file, as numpy.savez writes it.")
        with np.load(path, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "pickle" in str(error):
            raise DataError(
                f"{path} holds Python objects, which Muster never unpickles. Save plain arrays."
            ) from None
        raise DataError(f"Cannot read {path}: {error}.") from None


def load_idx(path: Path) -> np.ndarray:
    """The array in an IDX file, which may be gzipped."""
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
        zero, kind, rank = struct.unpack_from(">HBB", content)
        shape = struct.unpack_from(f">{rank}I", content, 4)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise DataError(f"Cannot read {path} as IDX: {error}.") from None
    if zero or kind not in _IDX_TYPES:
        raise DataError(f"{path} is not an IDX file.")
    dtype, body = np.dtype(_IDX_TYPES[kind]), content[4 + 4 * rank :]
    if len(body) != math.prod(shape) * dtype.itemsize:
        raise DataError(f"{path}: its header says {shape}, but it holds {len(body):,} bytes.")
    return np.frombuffer(body, dtype).reshape(shape).astype(dtype.newbyteorder("="))
