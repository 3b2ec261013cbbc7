import pytest

from tests.support.file_server import serve


@pytest.mark.slow
def test_the_ranks_of_a_node_download_a_model_once(launcher):
    from tests.support.finished_models import write_model

    write_model(launcher.folder / "hub/team/model")
    with serve(launcher.folder / "hub") as hub:
        launcher.online().launch(
            "recipes=tiny/pretrain",
            *("recipes.model.hf_model_name_or_path=team/model", "recipes.model.max_context_width=32"),
            *(
                "recipes.trainer.devices=2",
                "recipes.trainer.max_steps=1",
                "recipes.trainer.limit_val_batches=0",
            ),
            env={"HF_ENDPOINT": hub.url, "HF_HOME": str(launcher.folder / "cache")},
        )
    assert sum(transfer.path.endswith("model.safetensors") for transfer in hub.transfers) == 1
