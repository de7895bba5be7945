"""A worker finds the first model's config and tokenizer, whatever became of its folder."""

import shutil

import pytest

from warmfleet.core.options import EngineOptions
from warmfleet.models import checkpoint_of
from warmfleet.workers.serving.first_model import open_first_model, read_model_files


@pytest.mark.parametrize("damage", ["deleted", "overwritten"])
def test_the_copy_stands_in_for_a_folder_that_has_changed(damage, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (scratch := tmp_path / "scratch").mkdir()
    options, files = EngineOptions(model=str(folder)), read_model_files(folder)
    original = checkpoint_of(options)
    assert open_first_model(options, files, scratch).folder == folder
    if damage == "deleted":
        shutil.rmtree(folder)
    else:
        (folder / "config.json").write_text("{}")
    for _ in range(2):
        opened = open_first_model(options, files, scratch)
        assert (opened.name, opened.eos_token_ids) == (original.name, original.eos_token_ids)
        assert read_model_files(opened.folder) == files
    assert "tokenizer.json" in files and len(list(scratch.iterdir())) == 1
