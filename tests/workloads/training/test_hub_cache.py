from collections import Counter

import pytest

from tests.support.file_server import serve


@pytest.mark.slow
def test_ranks_download_a_model_once_ask_the_api_once_and_then_need_no_hub(launcher):
    from tests.support.finished_models import write_model

    def train(devices):
        return launcher.online().launch(
            "recipes=tiny/pretrain",
            *("recipes.model.hf_model_name_or_path=team/model", "recipes.model.max_context_width=32"),
            f"recipes.trainer.devices={devices}",
            *("recipes.trainer.max_steps=1", "recipes.trainer.limit_val_batches=0", "max_restarts=0"),
            env={"HF_ENDPOINT": hub.url, "HF_HOME": str(launcher.folder / "cache")},
        )

    write_model(launcher.folder / "hub/team/model")
    with serve(launcher.folder / "hub") as hub:
        refusals = [{"RateLimit": '"api";r=0;t=0'}]
        hub.limit = lambda: refusals.pop() if refusals else None
        train(2)
    assert sum(transfer.path.endswith("model.safetensors") for transfer in hub.transfers) == 1
    assert set(Counter(path for path in hub.asked if path.startswith("/api/")).values()) == {1}
    assert (train(1) / "training/logs/node-0.log").read_text().count("Retrying") <= 1
