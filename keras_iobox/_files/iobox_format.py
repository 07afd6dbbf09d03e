"""The `.iobox` container, which `docs/iobox-format.md` specifies."""

import functools
import io
import json
import math
import re
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import h5py
import keras
import numpy as np

from keras_iobox._files import tensors
from keras_iobox._files.bitstream import Reader, Writer
from keras_iobox._files.contents import as_json, contents_of
from keras_iobox._files.storage import damaged
from keras_iobox._keras_internals.saving import ASSETS, write_model_folder
from keras_iobox._methods.entropy import ADAPTIVE_WEIGHTS

MAGIC, VERSION = b"IOBX", 3
# Magic, version, checksum of the rest of the file; checksum of the tensors, range coder's words.
_START, _COUNTS = struct.Struct("<4sBI"), struct.Struct("<II")
# Common pieces of Keras configs, for deflate to refer to. Part of the format: never edit it.
_DICTIONARY = Path(__file__).with_name("dictionary.txt")
_BFLOAT16 = "bfloat16"
_RAW_DEFLATE = -zlib.MAX_WBITS  # With no header or checksum of its own.
# Parsed JSON takes many times its text's memory, so the manifest gets a part of `size_limit`, and
# an allowance that any small model's fits in.
_MANIFEST_DIVISOR, _MANIFEST_ALLOWANCE = 16, 2**20


class Entry(NamedTuple):
    """A tensor's place in Keras's weights file."""

    path: str
    dtype: str
    shape: list[int]

    @property
    def storage(self) -> np.dtype:
        if self.dtype != _BFLOAT16 and not re.fullmatch(r"[biufcV]\d+", self.dtype):
            raise ValueError(f"{self.dtype!r} is not a dtype")
        return np.dtype("V2" if self.dtype == _BFLOAT16 else f"<{self.dtype}")


def encode(model: keras.Model) -> bytes:
    entries, tensors_checksum = [], 0
    with contents_of(model) as saved:
        writer = Writer(adaptive=sum(dataset.size for dataset in saved.tensors) <= ADAPTIVE_WEIGHTS)
        for dataset in saved.tensors:
            path, shape, array = dataset.name[1:], list(dataset.shape), dataset[...]
            entries.append([path, dataset.attrs.get("dtype", array.dtype.str[1:]), shape])
            tensors.write(writer, array)
            tensors_checksum = zlib.crc32(array, tensors_checksum)
    assets = {name: content.decode("latin-1") for name, content in saved.assets.items()}
    deflater = zlib.compressobj(9, wbits=_RAW_DEFLATE, memLevel=9, zdict=_DICTIONARY.read_bytes())
    manifest = deflater.compress(as_json([saved.config, entries, assets]))
    words = writer.words()
    counts = _COUNTS.pack(tensors_checksum, len(words) // 4)
    body = [counts, words, manifest, deflater.flush(), *writer.raw_parts]
    checksum = functools.reduce(lambda so_far, part: zlib.crc32(part, so_far), body, 0)
    return b"".join([_START.pack(MAGIC, VERSION, checksum), *body])


class TooLarge(ValueError):
    def __init__(self, path: str, what: str, limit: int) -> None:
        super().__init__(
            f"{path} declares {what}, more than `size_limit={limit:,}` bytes allows. "
            "If you trust the file, pass a higher `size_limit`."
        )


def unpack(source: Path, path: str, folder: Path, size_limit: int) -> None:
    """Check `source`, a local copy of `path`, and fill `folder` with what Keras loads."""
    version, body = _checked_body(source, path)
    try:
        _unpack_body(path, version, body, folder, size_limit)
    except TooLarge, MemoryError, OSError:
        raise
    except Exception as error:  # zlib, json, h5py and the range coder each have their own.
        raise damaged(path, f"its contents cannot be read ({error})") from error


def _checked_body(source: Path, path: str) -> tuple[int, memoryview]:
    """The format's version, and all that follows the first checksum."""
    with source.open("rb") as file:
        start = file.read(_START.size)
        if not MAGIC.startswith(start[:4]):
            raise ValueError(
                f"{path} is not an .iobox file: it starts with {start[:4]!r}, not {MAGIC!r}. "
                "Pass a file that `save_compact` wrote."
            )
        if len(start) < _START.size:
            raise damaged(path, f"it is truncated, to {len(start)} bytes")
        _, version, checksum = _START.unpack(start)
        if not 1 <= version <= VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this release reads up to {VERSION}. "
                "It comes from a newer keras_iobox, so upgrade; or else it is damaged."
            )
        body = file.read()
    if not body or zlib.crc32(body) != checksum:
        raise damaged(path, "its checksum does not match, so it was truncated or altered")
    return version, memoryview(body)


def _unpack_body(path: str, version: int, body: memoryview, folder: Path, size_limit: int) -> None:
    tensors_checksum, word_count = _COUNTS.unpack_from(body)
    words_end = _COUNTS.size + 4 * word_count
    inflater = zlib.decompressobj(_RAW_DEFLATE, zdict=_DICTIONARY.read_bytes())
    text_limit = size_limit // _MANIFEST_DIVISOR + _MANIFEST_ALLOWANCE
    manifest = inflater.decompress(body[words_end:], text_limit)
    if len(manifest) == text_limit:
        raise TooLarge(path, f"over {text_limit:,} bytes of architecture and assets", size_limit)
    config, listed, assets = json.loads(manifest)
    entries = [Entry(*fields) for fields in listed]
    if not all(type(size) is int and size >= 0 for entry in entries for size in entry.shape):
        raise ValueError("a shape is not a list of sizes")
    declared = sum(math.prod(entry.shape) * entry.storage.itemsize for entry in entries)
    if declared > size_limit:
        raise TooLarge(path, f"{declared:,} bytes of weights", size_limit)

    reader = Reader(body[_COUNTS.size : words_end], memoryview(inflater.unused_data))
    weights, checksum = io.BytesIO(), 0
    with h5py.File(weights, "w") as file:
        for entry in entries:
            array = tensors.read(reader, entry.storage, tuple(entry.shape), version)
            checksum = zlib.crc32(array.data, checksum)
            dataset = file.create_dataset(entry.path, data=array)
            if entry.dtype == _BFLOAT16:
                dataset.attrs["dtype"] = _BFLOAT16
    if checksum != tensors_checksum:
        raise ValueError("the decoded weights do not match their checksum")
    write_model_folder(folder, as_json(config), weights.getvalue())
    _write_assets(assets, (folder / ASSETS).resolve())


def _write_assets(assets: dict[str, str], folder: Path) -> None:
    for name, content in assets.items():
        path = (folder / name).resolve()
        if folder not in path.parents:
            raise ValueError(f"the asset {name!r} lies outside the model")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode("latin-1"))
