"""A `.keras` file that is deflated and has no optimizer."""

import io
import zipfile
from pathlib import Path

import h5py
import keras

from keras_iobox._files.contents import ASSETS, CONFIG, METADATA, WEIGHTS, as_json, contents_of
from keras_iobox._files.storage import damaged

# Keras refuses a zip member of over 64 MiB that expands 100-fold, as very sparse weights do.
# Large tensors of large models are therefore deflated inside the HDF5 file.
_LARGE_MODEL_BYTES = 2**25
_LARGE_TENSOR_BYTES = 2**14
_ZIP_MAGIC = b"PK\x03\x04"


def encode(model: keras.Model) -> bytes:
    output = io.BytesIO()
    with contents_of(model) as saved, zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
        # Not deflated, or the date in it would make the size vary from one second to the next.
        archive.writestr(METADATA, saved.metadata, zipfile.ZIP_STORED)
        archive.writestr(CONFIG, as_json(saved.config))
        archive.writestr(WEIGHTS, _weights_file(saved.tensors))
        for name, content in saved.assets.items():
            archive.writestr(f"{ASSETS}/{name}", content)
    return output.getvalue()


def _weights_file(tensors: list[h5py.Dataset]) -> bytes:
    large_model = sum(tensor.nbytes for tensor in tensors) > _LARGE_MODEL_BYTES
    output = io.BytesIO()
    with h5py.File(output, "w", libver=("v108", "v110")) as file:
        for tensor in tensors:
            deflate = large_model and tensor.nbytes > _LARGE_TENSOR_BYTES
            compression = "gzip" if deflate else None
            copy = file.create_dataset(tensor.name, data=tensor[...], compression=compression)
            copy.attrs.update(tensor.attrs)
            copy.parent.attrs.update(tensor.parent.attrs)
    return output.getvalue()


def check(source: Path, path: str) -> None:
    """Refuse a damaged file, which Keras would call missing. `source` is a local copy of `path`."""
    with source.open("rb") as file:
        start = file.read(len(_ZIP_MAGIC))
        if not _ZIP_MAGIC.startswith(start):
            advice = "Pass a file that `save_compact` or `model.save` wrote."
            if h5py.is_hdf5(source):
                advice = "It is an HDF5 file, as Keras 2 wrote them: rename it to end in `.h5`."
            raise ValueError(
                f"{path} is not a .keras file: it starts with {start!r}, not {_ZIP_MAGIC!r}. "
                f"{advice}"
            )
        if not zipfile.is_zipfile(file):
            size = source.stat().st_size
            raise damaged(path, f"it is truncated, to {size:,} bytes, or its end was altered")
        try:
            with zipfile.ZipFile(file) as archive:
                names, altered = archive.namelist(), archive.testzip()
        except Exception as error:  # zipfile and zlib have half a dozen for a damaged archive.
            raise damaged(path, f"its contents cannot be read ({error})") from error
    if altered:
        raise damaged(path, f"the checksum of {altered} does not match, so it was altered")
    if CONFIG not in names:
        raise damaged(path, f"it has no {CONFIG}")
