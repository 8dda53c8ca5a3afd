"""The names under which marks are stored."""

from tierctl.tiers.format import document, marks
from tierctl.tiers.format.run_marks import decode_mark


def test_each_kind_of_mark_keeps_its_stored_spelling():
    classes = (
        marks.Start,
        marks.Finish,
        marks.Pin,
        marks.Unpin,
        marks.Annotation,
        marks.Imported,
        marks.Receipt,
    )
    assert [cls.kind for cls in classes] == [
        "start",
        "finish",
        "pin",
        "unpin",
        "annotation",
        "imported",
        "receipt",
    ]


def test_a_marks_name_comes_from_its_kind_and_not_from_its_class_or_its_keys():
    class Renamed(marks.Unpin):
        pass

    mark = Renamed(token="0" * 16, pin="a", kind="a key of a later release")
    assert mark.name == "unpin-0000000000000000.json"
    assert decode_mark(mark.name, document.encode(mark), "the mark").pin == "a"
