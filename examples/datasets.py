"""The public data sets that the examples and benchmarks use."""

import csv
import gzip
import hashlib
import io
import os
import urllib.request
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

UCI = "https://archive.ics.uci.edu/static/public"
GLIOMA_URL = f"{UCI}/759/glioma+grading+clinical+and+mutation+features+dataset.zip"
SEMEION_URL = f"{UCI}/178/semeion+handwritten+digit.zip"
# SHA-256 of each table's numbers in hundredths, so that line ends and trailing zeros don't count.
CHECKSUMS = {
    "TCGA_InfoWithGrade.csv": "d41f35e6a92adc8dea777f0e2b84b85daea81c125c298802e721ad83c187e1e2",
    "semeion.data": "717fdcf36b35ad0c05e273e295cd586f7bc10e3fb95cdc50fd5afc9eb2ab2e65",
}
DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")


def local_file(name):
    """The file of that name in the folder `IOBOX_DATA`, if there is one."""
    path = Path(os.environ.get("IOBOX_DATA", "."), name)
    return path if path.exists() else None


def download(url, name, read):
    with urllib.request.urlopen(url, timeout=60) as response:
        archive = zipfile.ZipFile(io.BytesIO(response.read()))
    members = {Path(member).name: member for member in archive.namelist()}
    table = read(archive.open(members[name]))
    found = hashlib.sha256(np.round(table.to_numpy(float) * 100).astype("<i8").tobytes())
    if found.hexdigest() != CHECKSUMS[name]:
        raise SystemExit(
            f"{name} from {url} has the checksum {found.hexdigest()}, not {CHECKSUMS[name]}. "
            "Check the file, and pass its path."
        )
    return table


def read_table(source):
    """A CSV file with any separator."""
    try:
        return pd.read_csv(source, sep=None, engine="python", encoding="utf-8-sig")
    except (OSError, ValueError, csv.Error) as error:
        raise SystemExit(
            f"{source} is not a UTF-8 table with its column names in the first line: {error}"
        ) from error


def _numbers(url, name, path, read):
    path = path or local_file(name)
    table = read(path) if path else download(url, name, read)
    numbers = table.apply(pd.to_numeric, errors="coerce")
    for row, column in np.argwhere(numbers.isna().to_numpy())[:1]:
        raise SystemExit(
            f"{path}: data row {row + 1}, column {table.columns[column]!r} holds "
            f"{table.iat[row, column]!r}, where a number is expected. Pass UCI's {name}."
        )
    return numbers


def glioma(path=None):
    """UCI Glioma Grading (Tasci et al., DOI 10.24432/C5R62J): a frame of features, and grades."""
    table = _numbers(GLIOMA_URL, "TCGA_InfoWithGrade.csv", path, read_table)
    grade = [name for name in table if name.strip().lower() == "grade"]
    if not grade:
        raise SystemExit(f"{path} needs a column 'Grade'. It has {list(table)}.")
    return table.drop(columns=grade).astype("float32"), table[grade[0]].to_numpy()


def semeion(path=None):
    """UCI Semeion Handwritten Digit (DOI 10.24432/C5SC8V): pixels as -1 and 1, and digits."""

    def read(source):
        return pd.read_csv(source, sep=r"[\s,;]+", engine="python", header=None)

    table = _numbers(SEMEION_URL, "semeion.data", path, read).to_numpy("float32")
    if table.shape[1] != 266:
        raise SystemExit(f"{path} has {table.shape[1]} columns, not 256 pixels and 10 labels.")
    return table[:, :256] * 2 - 1, table[:, 256:].argmax(axis=1)


def fashion_mnist(shape=(784,)):
    """Zalando's Fashion-MNIST as (x, y) for 55,000 training, 5,000 validation and test rows."""
    if DEBIAN_FASHION.exists():
        x, y, x_test, y_test = (
            np.frombuffer(gzip.decompress((DEBIAN_FASHION / name).read_bytes()), "u1", offset=skip)
            for part in ("train", "t10k")
            for name, skip in (
                (f"{part}-images-idx3-ubyte.gz", 16),
                (f"{part}-labels-idx1-ubyte.gz", 8),
            )
        )
    else:
        import keras

        (x, y), (x_test, y_test) = keras.datasets.fashion_mnist.load_data()
    x, x_test = (images.reshape(-1, *shape).astype("float32") / 255 for images in (x, x_test))
    y, y_test = y.astype("int32"), y_test.astype("int32")
    return (x[:55000], y[:55000]), (x[55000:], y[55000:]), (x_test, y_test)
