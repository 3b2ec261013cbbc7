"""Keeps a training stage's data.json. Each checkpoint holds a copy, which a later attempt's data must match."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from launcher.agent import checkpoints
from launcher.agent.records import warn
from launcher.workloads.data import hub
from launcher.workloads.data.account import Account, LossLimit, changed_data_message, checkpoint_account
from launcher.workloads.data.prepared import is_prepared
from launcher.workloads.data.records import Records
from launcher.workloads.data.stored_splits import require_same_files
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training.starting_model import StartingModel
from launcher.workloads.training.width import widest


@dataclass
class DataRecord:
    start: StartingModel
    checkpoint: Path | None
    """This attempt resumes from it."""
    trained_on: dict[str, Any]
    """Holds the checkpoint's data.json. A checkpoint of an early release has none."""
    commits: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, start: StartingModel) -> "DataRecord":
        # On Trainium and in PPO's makers, the process that reads the data is not one that resumes.
        whole = checkpoints.complete(start.session.run.checkpoint_dir)
        checkpoint = start.session.resume_from or (whole[-1] if whole else None)
        return cls(start, checkpoint, checkpoint_account(checkpoint) if checkpoint else {})

    def resolve(self, records: Records) -> dict[str, str]:
        """Returns the commits to read from the hub: the checkpoint's, else the newest."""
        return hub.resolve_commits(records.shards, self.trained_on.get("commits", {}))

    def pin(self, records: Records, resolved: dict[str, str]) -> Records:
        """Returns the records to read, at the `resolved` commits."""
        if self.checkpoint and not self.trained_on:
            self._require_same_files()
        self.commits = resolved
        return replace(records, shards=hub.pinned(records.shards, resolved))

    def _require_same_files(self) -> None:
        source, earlier = self.start.settings.data, self.start.session.run.input("data")
        location = source.train_dir or earlier or (source.fallback.path if source.fallback else None)
        for place, split in ((location, "train"), (source.val_dir, "validation")):
            if place and not is_prepared(place):
                require_same_files(str(place), split)

    def settle(
        self,
        account: Account,
        share: float,
        *,
        validates: bool = True,
        settled_earlier: Sequence[Account] = (),
    ) -> None:
        """Writes data.json, and refuses changed data or a loss above `share`. Call it on one rank of each file system.

        `settled_earlier` are the accounts of prepared data, whose losses their own stage has accepted.
        """
        start, more = self.start, dict[str, object](commits=self.commits) if self.commits else {}
        whole = Account.total([*settled_earlier, account]) if settled_earlier else account
        if self.trained_on and self.trained_on["identity"] != whole.identity:
            raise WorkloadError(changed_data_message(self.checkpoint, self.trained_on, whole))
        accepted = self.trained_on.get("accepted_lost_share", 0)
        if self.checkpoint and not self.trained_on:
            accepted = account.lost_share
            warn(f"{self.checkpoint} does not record its data, so a change since then cannot be noticed.")
        if accepted > share:
            # The run began before there was a limit, and must be able to end.
            share = more["accepted_lost_share"] = accepted
        key, width_key = map(start.session.run.key, ("model.data.max_lost_share", "model.max_context_width"))
        whole.write(start.session.run.folder, **more)
        account.check(LossLimit(share, key, width_key, widest(start.settings, start.config)))
        if whole.held_out and not validates:
            warn(
                f"this trainer has no validation, so the data's {whole.held_out} validation records are only "
                "held out. A later evaluation stage can score them."
            )
