import pytest

from radial_attn import InputError
from radial_attn.io.files import check_writable, output_path, replacing


def test_an_interrupted_write_leaves_the_old_file_and_no_draft(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_killed_runs_draft_is_cleared_and_a_live_one_is_not(tmp_path):
    for name in (".draft-0123456789ab.mp4", ".draft-0123456789ab-lock", ".draft-of-my-novel.txt"):
        (tmp_path / name).write_text("half")
    with replacing(tmp_path / "a.txt") as draft:
        draft.write_text("whole")
        check_writable(tmp_path / "b.txt")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "a.txt": "whole",
        ".draft-of-my-novel.txt": "half",
    }


@pytest.mark.parametrize(("name", "cause"), [("loop", "leads back to itself"), ("loop/a.txt", "cannot write")])
def test_a_link_that_loops_is_named(tmp_path, name, cause):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(InputError, match=cause):
        check_writable(tmp_path / name)


def test_a_link_is_followed_and_the_mode_is_kept(tmp_path):
    real, link = tmp_path / "real.txt", tmp_path / "link.txt"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real)
    with replacing(link) as draft:
        draft.write_text("new")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (True, "new", 0o640)


@pytest.mark.parametrize(
    ("name", "cause"), [(".", "a folder"), ("no/a.txt", "does not exist"), ("a" * 300, "too long")]
)
def test_unwritable_places_are_named(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        check_writable(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_runs_at_the_same_time_get_different_default_names(tmp_path):
    default = str(tmp_path / "output.mp4")
    (tmp_path / "output-2.mp4").symlink_to("absent")
    with output_path(None, default) as first:
        check_writable(first)  # it clears abandoned locks
        with output_path(None, default) as second:
            assert (first.name, second.name) == ("output.mp4", "output-3.mp4")
    with output_path(None, default) as unused:
        assert unused == first
    assert [path.name for path in tmp_path.iterdir()] == ["output-2.mp4"]
