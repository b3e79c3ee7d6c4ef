import pytest

from oodlib.book.course import roster

CANVAS = """Student,ID,SIS Login ID,Section,Week 1 (77)
,,,,Manual Posting
    Points Possible,,,,6.00
"Müller, Zoë",11,zm1,OOD 101,
"Total, Ann",12,at2,OOD 101,5.00
"Student, Test",13,8c1f,OOD 101,
"""
MOODLE = """"First name","Last name","ID number",Institution,"Email address","Course total (Real)"
Zoë,Müller,,,zm1@example.org,-
Ann,Total,,,at2@example.org,5.00
"""
ALIGNED = """name         id
Zoë Müller   11
Ann Total    12
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("text", "column", "names"),
    [
        (CANVAS, "name", ["Müller, Zoë", "Total, Ann"]),
        (CANVAS, "SIS Login ID", ["zm1", "at2"]),
        (MOODLE, "name", ["Zoë Müller", "Ann Total"]),
        (ALIGNED, "name", ["Zoë Müller", "Ann Total"]),
        ("name\nZoë\n", "name", ["Zoë"]),
    ],
)
def test_an_export_gives_its_students(text, column, names, encoding, tmp_path):
    (tmp_path / "roster.csv").write_text(text, encoding)
    assert list(roster.read(tmp_path / "roster.csv", column)) == names


@pytest.mark.parametrize(
    "text",
    [
        'name,id\n"Doe, J",1\n007,2\nNA,3\n',
        "\ufeffClass list\r\n\r\nid; Name \r\n1;Doe, J\r\n;\r\n2;007\r\n3; NA",
        "NAME\tid\nDoe,\u00a0J\t1\n007\t2\nNA\t3\n",
        'sep=;\nname;id\n"Doe, J" ;1\n007;2\nNA;3\nTotal:;3\n',
        'name\n"Doe, J"\n007\nNA\n\nTotal: 3\n',
        'name\n"Doe, J"\n007\nNA\n3 students\n',
        'name,note\n"Doe, J","two\nlines"\n007,\nNA,\n',
    ],
)
def test_a_roster_is_read_as_text(tmp_path, text):
    (tmp_path / "roster.csv").write_bytes(text.encode())
    assert list(roster.read(tmp_path / "roster.csv")) == ["Doe, J", "007", "NA"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"email\na\n", "no column called 'name'.+--column"),
        (b"name\na\nb\na\n", "Line 4 .+ repeats 'a' from line 2"),
        (b"name,id\nDoe, J,1\n", "Line 2 .+ quotes"),
        (b"name,id\n,1\n", "Line 2 .+ no student"),
        (b"name\n", "no students"),
        (b'name,id\n"Ada,1\nBob,2\nCy,3\n', "Line 2 .+ quote that is not closed"),
        (b'name,id\nAda,"1\nBob,2\n"Cy",3\n', "Line 2 .+ quote that is not closed"),
        (b'name\n"Ada\nBob\nCy"\nDee\n', "Line 2 .+ quote not closed"),
    ],
)
def test_a_doubtful_roster_is_refused(tmp_path, data, cause):
    (tmp_path / "roster.csv").write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        roster.read(tmp_path / "roster.csv")


@pytest.mark.parametrize(
    ("header", "old", "new", "verdict"),
    [
        ("name", "Alan Turnig", "Alan Turing", "one"),
        ("name", "zoe muller", '"Müller, Zoë"', "one"),
        ("name", "Maria Lopez", "Mario Lopez", "doubt"),
        ("name", "Amy Lee", "May Lee", "doubt"),
        ("name", "student 120345", "student 123045", "doubt"),
        ("name,id", "Maria Lopez,2", "Mario Lopez,3", "two"),
        ("name,E-mail", "Maria Lopez,maria@x.org", "Mario Lopez,mario@x.org", "two"),
        ("name,id", "Jon Smith,2", "John Smith,2", "one"),
        ("name,email", "Ann Old,a1@x.org", "Bea Smith,A1@x.org", "one"),
        ("name,id,email", "Ann Old,7001,old@x.org", "Ann New,7001,new@x.org", "one"),
        ("name,id", "Ann Old,2", "Bea Smith,2", "doubt"),
        ("name,id,email", "Maria,2,maria@x.org", "Mario,2,mario@x.org", "doubt"),
        ("name,email", "Alan Turnig,turnig@x.org", "Alan Turing,turing@x.org", "doubt"),
        ("name,id", "Maria Lopez,-", "Mario Lopez,-", "doubt"),
    ],
)
def test_ids_or_else_the_spelling_tell_a_correction_from_a_newcomer(
    tmp_path, header, old, new, verdict
):
    def read(row):
        (tmp_path / "roster.csv").write_text(f"{header}\n{row}\n", "utf-8")
        return roster.read(tmp_path / "roster.csv")

    before, now = read(old), read(new)
    renamed = dict(zip(before, now, strict=True))
    if verdict == "doubt":
        with pytest.raises(ValueError, match="--rename OLD NEW"):
            roster.corrections(before, now, {})
    else:
        assert roster.corrections(before, now, {}) == (renamed if verdict == "one" else {})
    assert roster.corrections(before, now, renamed) == renamed
