"""This stage downloads a model, a data set or a repository, so that later stages need no network."""

from collections.abc import Iterable, Sequence

from launcher.plan import Artifact, Job
from launcher.settings.data_source import FILE_PACKAGES
from launcher.settings.download import (
    SPLIT_FILES_CURE,
    DownloadSettings,
    Files,
    file_name,
    is_archive,
    without_archive_extension,
)
from launcher.settings.files.splits import AmbiguousSplitError, named_splits
from launcher.stages.base import Stage
from launcher.stages.data.sharded import sharded_job
from validations.errors import Fault


class Download(Stage[DownloadSettings]):
    settings_model = DownloadSettings
    cpu_only = True

    def makes(self) -> Sequence[Artifact]:
        made = {Artifact.MODEL: self.settings.model, Artifact.CORPUS: self.settings.dataset}
        return [artifact for artifact, files in made.items() if files.source]

    def check(self) -> Iterable[Fault]:
        parts = self._parts()
        if not any(files.source for files in parts.values()):
            cure = "Set it, dataset.source or repository.source to a hub name or a URL"
            yield self.fault("model.source", "there is nothing to download", cure, [])
        for key, files in parts.items():
            yield from self._check_files(key, files)
        dataset = self.settings.dataset
        if dataset.sample_size and any(map(is_archive, dataset.source)):
            problem, cure = "an archive is fetched whole", "Remove it, or give the URLs of data files"
            yield self.fault("dataset.sample_size", problem, cure, dataset.sample_size)
        if dataset.split_files and dataset.by_split:
            cure = "Set dataset.split and dataset.val_split instead, or choose files with dataset.include"
            yield self.fault("dataset.split_files", "applies only to files", cure, dataset.split_files)
        if not (dataset.hub_name or dataset.split_files):
            try:
                named_splits([without_archive_extension(file_name(url)) for url in dataset.source])
            except AmbiguousSplitError as error:
                yield self.fault("dataset.split_files", str(error), SPLIT_FILES_CURE, dataset.split_files)

    def job(self, base: Job) -> Job:
        dataset = self.settings.dataset
        packages = ["huggingface_hub"] if any(files.hub_name for files in self._parts().values()) else []
        if any(is_archive(url) for files in self._parts().values() for url in files.source):
            packages += ["backports.tarfile"]
        if dataset.by_split:
            packages += ["datasets", "zstandard"]
        elif dataset.sample_size:
            packages += FILE_PACKAGES
        return sharded_job(base, self.settings, "download", packages)

    def _parts(self) -> dict[str, Files]:
        settings = self.settings
        return {"model": settings.model, "dataset": settings.dataset, "repository": settings.repository}

    def _check_files(self, key: str, files: Files) -> Iterable[Fault]:
        sources = list(files.source)
        if len(sources) > 1 and not all("://" in source for source in sources):
            yield self.fault(
                f"{key}.source", "has a hub name among others", "Give one name, or URLs", sources
            )
        elif len(set(map(file_name, sources))) < len(sources):
            yield self.fault(f"{key}.source", "has two files of one name", "Leave one out", sources)
        changed = files.model_dump(exclude_defaults=True, exclude={"source", "sample_size", "split_files"})
        for name, value in changed.items():
            if not files.hub_name:
                cure = f"Remove it, or set {key}.source to a hub name"
                yield self.fault(f"{key}.{name}", "applies only to a name on the hub", cure, value)
            elif name in ("subset", "split", "val_split") and (files.include or files.exclude):
                cure = "Choose by split or by file pattern, not both"
                yield self.fault(f"{key}.{name}", "has no effect beside include or exclude", cure, value)
