"""What a verb sets up before it loads a model on this machine."""

import os

import pytest

from launcher.cli import local_models


@pytest.mark.parametrize(("shell", "used"), [("", "http://site.invalid"), ("http://mine.invalid",) * 2])
def test_the_sites_mirror_serves_unless_the_shell_names_one(tmp_path, monkeypatch, shell, used):
    (tmp_path / "site.yaml").write_text("env_vars: {HF_ENDPOINT: 'http://site.invalid'}")
    variables = {"RECIPE_LAUNCHER_SITE": str(tmp_path / "site.yaml"), "HF_ENDPOINT": shell}
    monkeypatch.setattr(os, "environ", {**os.environ, **variables})
    monkeypatch.setattr(local_models, "hide_unused_deepspeed", lambda: None)
    with local_models.with_model_libraries("chat"):
        assert os.environ["HF_ENDPOINT"] == used
