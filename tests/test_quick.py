"""`pytest @tests/quick.txt`, the quick subset, keeps up with the tests."""

from pathlib import Path

TESTS = Path(__file__).parent
ENTRIES = (TESTS / "quick.txt").read_text().split()


def test_it_has_something_from_every_folder():
    folders = {path.parent.name for path in TESTS.glob("*/test_*.py")}
    assert folders == {Path(entry).parts[1] for entry in ENTRIES}


def test_each_entry_exists():
    for entry in ENTRIES:
        file, _, test = entry.partition("::")
        assert (TESTS.parent / file).exists(), entry
        assert not test or f"def {test.partition('[')[0]}(" in (TESTS.parent / file).read_text(), entry
