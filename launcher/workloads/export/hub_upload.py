"""Uploads an export to the Hugging Face hub, and never to a repository that is more open than was asked."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi

from launcher.settings.export import ExportSettings
from launcher.workloads.stage_run import StageRun, WorkloadError

_WEIGHTS = (".safetensors", ".gguf", ".data")
_LARGEST_SEARCHED = 1 << 27
_SHADOWING = (
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("adapter_config.json", "adapter_model.safetensors", "chat_template.jinja"),
)
"""Left from an earlier upload, these files would be loaded in place of the new model's."""


def prepare(run: StageRun[ExportSettings]) -> None:
    """Creates the repository if it is missing, and checks its visibility and that the token may write to it."""
    name, private = run.settings.push_to_hub, run.settings.hub_private_repo
    api = _api()
    cure = (
        f"Check {run.key('push_to_hub')}, that HF_TOKEN may write there, and that this node reaches the hub"
    )
    with _explained(f"cannot write to {name} on the hub", cure):
        api.create_repo(name, private=private, exist_ok=True)
        api.auth_check(name, write=True)
        is_private = api.model_info(name).private is True
    key = run.key("hub_private_repo")
    if private and not is_private:
        raise WorkloadError(
            f"{name} is public, so nothing was uploaded. Name another repository, make this one private, "
            f"or set {key}=false to publish the model."
        )
    if is_private and not private:
        raise WorkloadError(
            f"{name} is private, and opening it would publish its history too. "
            f"Make it public in its settings on the hub, or set {key}=true."
        )


def upload(run: StageRun[ExportSettings], source: str) -> str:
    """Uploads `output/`, and returns the repository's address. `source` is the model that was exported."""
    name, api = run.settings.push_to_hub, _api()
    _require_nothing_private(run, source)
    # Someone may have opened the repository while the files were written.
    prepare(run)
    with _explained(
        f"the upload to {name} failed", f"The export is whole in {run.output_dir}; resume uploads it again"
    ):
        api.upload_folder(
            repo_id=name,
            folder_path=run.output_dir,
            commit_message="Upload with recipe-launcher",
            delete_patterns=list(_SHADOWING) if "huggingface" in run.settings.formats else None,
        )
    return f"{api.endpoint}/{name}"


def _token() -> str:
    if token := os.environ.get("HF_TOKEN", "").strip():
        return token
    raise WorkloadError("push_to_hub needs a token that may write. Export HF_TOKEN, then resume.")


def _api() -> HfApi:
    return HfApi(token=_token())


def _require_nothing_private(run: StageRun[ExportSettings], source: str) -> None:
    # A path of one part, such as /model, may well be a token in a vocabulary.
    paths = [
        path for path in (run.folder.absolute().parent, Path(source)) if path.root and len(path.parts) > 2
    ]
    private = {_token(): "the hub token", **{str(path): f"the path {path}" for path in paths}}
    for file in sorted(filter(Path.is_file, run.output_dir.rglob("*"))):
        if file.suffix in _WEIGHTS or file.stat().st_size > _LARGEST_SEARCHED:
            continue
        content = file.read_bytes()
        for text, what in private.items():
            if os.fsencode(text) in content:
                raise WorkloadError(
                    f"{file} holds {what}, so nothing was uploaded. "
                    f"Take it out of {run.key('card')} or of the model's own files, then resume."
                )


@contextmanager
def _explained(what: str, cure: str) -> Iterator[None]:
    try:
        yield
    except (
        Exception
    ) as error:  # The hub's client, its HTTP library and its storage library share no base class.
        reason = " ".join(str(error).replace(_token(), "***").split())[:400].rstrip(".")
        raise WorkloadError(f"{what}: {type(error).__name__}: {reason}. {cure}.") from None
