"""This stage drops poor and repeated documents. Its thresholds have datatrove's names and defaults."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from launcher.plan import Artifact, Job
from launcher.settings.quality_filtering import (
    LANGUAGES,
    OWN_FULL_STOP,
    WITH_SCRIPT,
    QualityFilteringSettings,
    known_language,
)
from launcher.stages.base import Need, Stage
from launcher.stages.data.sharded import corpus_need, reading_packages, sharded_job
from validations.errors import Fault


class QualityFiltering(Stage[QualityFilteringSettings]):
    uses_hub_cache = True
    settings_model = QualityFilteringSettings
    cpu_only = True

    def takes(self) -> Sequence[Need]:
        return corpus_need(self.settings.data)

    def makes(self) -> Sequence[Artifact]:
        return (Artifact.CORPUS,)

    def check(self) -> Iterable[Fault]:
        language, filters = self.settings.language, self.settings.filters
        code, gopher, c4 = known_language(language), filters.gopher_quality, filters.c4_quality
        if code in OWN_FULL_STOP and c4.enabled and c4.filter_no_terminal_punct:
            problem = f"would remove every line, since it does not know the full stop of {language}"
            yield self.fault("filters.c4_quality.filter_no_terminal_punct", problem, "Set it to false", True)
        if code or not filters.wanted:
            return
        if not WITH_SCRIPT.fullmatch(language):
            cure = (
                f"There are rules for {', '.join(LANGUAGES)}. Choose generic/deduplicate, which suits any language; "
                "or give datatrove's code with a script, such as cmn_Hani, and your own stop words and thresholds"
            )
            yield self.fault("language", "the filters have no rules for this language", cure, language)
        elif gopher.enabled and gopher.min_stop_words and gopher.stop_words is None:
            cure = "List some, or set min_stop_words to null"
            yield self.fault(
                "filters.gopher_quality.stop_words", f"none are known for {language}", cure, None
            )

    def job(self, base: Job) -> Job:
        packages = ("datatrove[processing]", "spacy", "orjson", *reading_packages(base, self.settings.data))
        records = self.settings.data.to_check(f"{self.context.key}.data", "text")
        return replace(sharded_job(base, self.settings, "quality_filtering", packages), records=records)
