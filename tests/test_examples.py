import io
import re
import zipfile

import pandas as pd
import pytest
from helpers import QUICKEST, ROOT, data_file, once, python

pytestmark = [once, pytest.mark.slow]
EXAMPLES = ROOT / "examples"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def test_quickstart(tmp_path):
    printed = python(EXAMPLES / "quickstart.py", cwd=tmp_path)
    before, after = map(float, re.search(r"accuracy +(\S+) +(\S+)", printed).groups())
    assert after > before - 0.02 > 0.9
    assert float(re.search(r"\nbytes .* (\S+)x", printed)[1]) > 10


def test_importing_loads_nothing_heavy():
    script = (
        "import sys, keras; a = set(sys.modules); import keras_iobox; print(*{*sys.modules} - a)"
    )
    added = {name.split(".")[0] for name in python("-c", script).split()}
    assert "keras_iobox" in added
    assert not added & {"sklearn", "tensorflow_probability", "tf_keras", "arviz_stats", "ckmeans"}


@pytest.mark.parametrize(
    ("name", "file", "expected"),
    [("glioma", "TCGA_InfoWithGrade.csv", "switch_point"), ("semeion", "semeion.data", "genetic")],
)
def test_paper_examples(name, file, expected, tmp_path):
    printed = python(
        EXAMPLES / f"{name}.py", data_file(file), "--seeds=1", cwd=tmp_path, KERAS_BACKEND=QUICKEST
    )
    assert expected in printed
    assert list(tmp_path.glob("output/*.png"))


def test_a_download_is_checked(monkeypatch):
    import datasets

    text = data_file("semeion.data").read_text()
    monkeypatch.setenv("IOBOX_DATA", "nowhere")

    def serve(content):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.writestr("semeion.data", content)
        monkeypatch.setattr(
            "urllib.request.urlopen", lambda *_, **__: io.BytesIO(buffer.getvalue())
        )

    serve(re.sub(r"(\d)", r"\1.0000", text).replace("\n", " \r\n"))
    assert datasets.semeion()[0].shape == (1593, 256)
    serve("1" + text[1:])
    with pytest.raises(SystemExit, match="checksum"):
        datasets.semeion()


def test_the_raw_table_reads_the_same_however_it_was_saved(tmp_path):
    import lab_tests

    text = "Grade,Gender,Age_at_diagnosis,Race,IDH1,Untested\n"
    text += "LGG,Male,51 years 73 days,white,MUTATED,--\n"
    text += "GBM,--,87 years,not reported,NOT_MUTATED,\n"
    (tmp_path / "a.csv").write_text(text)
    (tmp_path / "b.csv").write_text(text.upper().replace(",", "; ") + ";;;;\n", "utf-8-sig")
    plain, other = (lab_tests.read(tmp_path / name)[0] for name in ("a.csv", "b.csv"))
    pd.testing.assert_frame_equal(plain, other)
    assert list(plain["AGE_AT_DIAGNOSIS"]) == pytest.approx([51.2, 87], abs=0.01)
    assert list(plain.iloc[1].isna()) == [True, False, True, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "first line"),
        ("a,b\n1,2\n1,2,3,4\n", "first line"),
        ("Grade,Race\n", "no rows"),
        ("Grade,Gender,Age_at_diagnosis,Race\nLGG,Male,51 years,--\n", "RACE is empty"),
    ],
)
def test_an_unreadable_table_gets_a_message(text, message, tmp_path):
    import lab_tests

    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(SystemExit, match=message):
        lab_tests.read(tmp_path / "a.csv")
