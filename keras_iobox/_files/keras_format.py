"""A `.keras` file that is deflated and has no optimizer."""

import io
import posixpath
import zipfile
from pathlib import Path

import h5py
import keras

from keras_iobox._files.contents import as_json, contents_of
from keras_iobox._files.storage import damaged
from keras_iobox._keras_internals.saving import ASSETS, CONFIG, METADATA, WEIGHTS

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
    with _undated_file(output) as file:
        for tensor in tensors:
            group = _undated_group(file, tensor.parent.name)
            group.attrs.update(tensor.parent.attrs)
            deflate = large_model and tensor.nbytes > _LARGE_TENSOR_BYTES
            compression = "gzip" if deflate else None
            copy = file.create_dataset(tensor.name, data=tensor[...], compression=compression)
            copy.attrs.update(tensor.attrs)
    return output.getvalue()


def _undated_file(output: io.BytesIO) -> h5py.File:
    """A file in HDF5 1.8's layout, the smaller one, without the times that it gives each group.

    They would make the deflated size vary, and `h5py.File` leaves them out only from h5py 3.15 on.
    """
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_fileobj_driver(h5py.h5fd.fileobj_driver, output)
    access.set_libver_bounds(h5py.h5f.LIBVER_V18, h5py.h5f.LIBVER_V110)
    creation = h5py.h5p.create(h5py.h5p.FILE_CREATE)
    creation.set_obj_track_times(False)
    return h5py.File(h5py.h5f.create(repr(output).encode(), fcpl=creation, fapl=access))


def _undated_group(file: h5py.File, path: str) -> h5py.Group:
    if path not in file:
        _undated_group(file, posixpath.dirname(path))
        creation = h5py.h5p.create(h5py.h5p.GROUP_CREATE)
        creation.set_obj_track_times(False)
        h5py.h5g.create(file.id, path.encode(), gcpl=creation)
    return file[path]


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
