import pytest


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path_factory, monkeypatch):
    """A run that fails saves its step in the working directory."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
