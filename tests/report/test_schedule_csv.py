import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_hypertune.report.schedule import Schedule

FORMAT_1 = Path(__file__).parent / "data" / "format_1.csv"


def load(tmp_path, content):
    path = tmp_path / "typed.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Schedule.load(path)


def test_the_stored_format_1_file_reads_and_is_written_again_the_same(tmp_path):
    schedule = Schedule.load(FORMAT_1)
    assert schedule.steps == [0, 20, 500, 1500]
    assert schedule.columns == {
        "dropout/net.2": [0.1, 0.15000000000000002, 0.325, 0.41],
        "weight_decay": [0.0, 1e-5, 3.1e-4, 2e-3],
        "augment/rotation": [0.0, 1.125, 12.5, 7.25],
    }
    schedule.save(path := tmp_path / "new" / "folder" / "schedule.csv")
    assert path.read_text() == FORMAT_1.read_text()


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.text('aB/.:,;|"é$0', min_size=1), min_size=1, max_size=4, unique=True),
    st.sets(st.integers(0, 10**12), min_size=1, max_size=4),
    st.data(),
)
def test_names_and_floats_round_trip_exactly(tmp_path_factory, names, steps, data):
    schedule = Schedule()
    for step in sorted(steps):
        schedule.append(step, {n: data.draw(st.floats(allow_nan=False, allow_infinity=False)) for n in names})
    schedule.save(path := tmp_path_factory.getbasetemp() / "round_trip.csv")
    assert Schedule.load(path) == schedule


def test_an_empty_schedule_round_trips(tmp_path):
    Schedule().save(tmp_path / "empty.csv")
    assert Schedule.load(tmp_path / "empty.csv") == Schedule()


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("disk full")

    (path := tmp_path / "schedule.csv").write_text("old")
    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(OSError, match="disk full"):
        Schedule.load(FORMAT_1).save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffstep,dropout/a,weight_decay,format_version\r\n0,0.07,0,1\r\n10,1.125,1E-05,\r\n",
        "step;dropout/a;Weight Decay\n0;0,07;0\n10;1,125;1,00E-05\n",
        'step,dropout/a,weight_decay\n0,"0,07",0\n10,"1,125",1e-5\n',
        "STEP\tDROPOUT/A\tWEIGHT_DECAY\n0\t.07\t0\n10.0\t1.125\t0.00001",
        "Step,Dropout/A,Weight Decay,Format Version\n0,7%,0,1\n10,112.5 %,1e-5,1.0\n",
        "Run 3, by step;;\n\n;step;dropout/a;weight_decay;\n;;;\n;0;0.07;0;\n\n;10;1.125;1e-5;\n;;;\n",
        'weight_decay, "step", dropout/a\n1e-5, 10, 1.125\n0, 0, 0.07\n0, 0, 0.07\n',
    ],
)
def test_files_from_spreadsheets_and_editors_read_the_same(tmp_path, text):
    schedule = load(tmp_path, text)
    assert schedule.steps == [0, 10]
    assert schedule.columns == {"dropout/a": [0.07, 1.125], "weight_decay": [0.0, 1e-5]}


def test_module_paths_keep_their_case(tmp_path):
    assert load(tmp_path, "Step,dropout/LSTM\n0,0.1").names == ["dropout/LSTM"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no row is a header.*Start the table"),
        ("step,a\n", "row 1: there are no rows"),
        ("step,a,a\n0,1,2", "row 1: two columns are named 'a'"),
        ("step,a\n\n0,nan", "row 3: 'a' is 'nan'.*Write one"),
        ("step,a\n0,1e999", "row 2.*not a finite number"),
        ("step,a,b\n0,1", "row 2: 'b' is empty. Fill"),
        ("step,a\n0,0,5", "row 2: '5' is in column 3.*decimals with a point"),
        ("step,a,format_version\n0,0,1,1", "row 2: '1' is in column 4"),
        ("step,a\n0,1\n0,2", "row 3: step 0 is given twice"),
        ("step,a\n-1,1", "row 2.*whole number"),
        ("step,a\n0.5,1", "row 2.*whole number"),
        ("step;a\n2.000;0,5", "row 2.*thousands. Write 2000"),
        ("step;a\n0;1,250", "row 2.*thousands. Write 1250 or 1.2500"),
        ("step;a\n0;0,5\n1;1.250", "row 3.*thousands"),
        ("step,a,format_version\n0,cosine,2", "row 2: the format version is 2.*Upgrade"),
        ("step,a,format_version\n0,1,x", "row 2: format_version is 'x'. Set it to 1"),
        ("step,a\n0,1".encode("utf-16"), "row 1.*Save it as 'CSV UTF-8'"),
    ],
)
def test_a_bad_file_is_refused_with_row_cause_and_remedy(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"typed.csv.*{message}"):
        load(tmp_path, content)
