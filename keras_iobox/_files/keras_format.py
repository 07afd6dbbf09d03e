"""A `.keras` file that is deflated and has no optimizer."""

import zipfile
from pathlib import Path

import h5py
import keras

from keras_iobox._files import unzipped

# Keras refuses a zip member of over 64 MiB that expands 100-fold, as very sparse weights do.
# Large tensors of large models are therefore deflated inside the HDF5 file.
_LARGE_MODEL_BYTES = 2**25
_LARGE_TENSOR_BYTES = 2**14


def write(model: keras.Model, target: Path, scratch: Path) -> None:
    config = unzipped.save(model, folder := scratch / "model")
    (folder / unzipped.CONFIG).write_text(unzipped.as_json(config))
    weights = folder / unzipped.WEIGHTS
    full = weights.rename(scratch / "full.h5")
    with h5py.File(full) as source, h5py.File(weights, "w", libver=("v108", "v110")) as copy:
        _copy_weights(source, copy, deflate=full.stat().st_size > _LARGE_MODEL_BYTES)
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(folder.rglob("*")):
            if path.is_file():
                archive.write(path, path.relative_to(folder))


def _copy_weights(source: h5py.Group, copy: h5py.Group, deflate: bool) -> None:
    copy.attrs.update(source.attrs)
    for name, item in source.items():
        if isinstance(item, h5py.Group):
            if name != "optimizer":
                _copy_weights(item, copy.create_group(name), deflate)
        elif deflate and item.nbytes > _LARGE_TENSOR_BYTES:
            copy.create_dataset(name, data=item[()], compression="gzip").attrs.update(item.attrs)
        else:
            source.copy(item, copy, name)
