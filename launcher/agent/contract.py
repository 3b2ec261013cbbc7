"""Names the variables and files by which the agent and its program talk. docs/resuming.md lists them for users."""

RUNTIME_FILE = "runtime.zip"
"""This file in the run's folder holds the agent and the workloads."""

RUN_DIR = "LAUNCHER_RUN_DIR"
STAGE_DIR = "LAUNCHER_STAGE_DIR"
OUTPUT_DIR = "LAUNCHER_OUTPUT_DIR"
CHECKPOINT_DIR = "LAUNCHER_CHECKPOINT_DIR"
METRICS_FILE = "LAUNCHER_METRICS_FILE"
INPUT_PREFIX = "LAUNCHER_INPUT_"

ATTEMPT = "LAUNCHER_ATTEMPT"
"""This is the attempt's number. It counts from 1, over restarts and requeues."""

RESUME_FROM = "LAUNCHER_RESUME_FROM"
"""This is the newest complete checkpoint when the attempt began, or empty."""

ATTEMPT_TOKEN = "LAUNCHER_ATTEMPT_TOKEN"
"""This is a random secret that all nodes of one attempt share. Each derives it: it is in no file, message or log."""

SECOND_PORT = "LAUNCHER_SECOND_PORT"
"""This is another free port of the first node, beside MASTER_PORT."""

ATTEMPT_FILE = "attempt"
"""This file in the stage's folder holds the newest attempt's number. A process of an older one must write nothing."""

STOP_FILE = "LAUNCHER_STOP_FILE"
"""This file appears on each node when the job is about to be ended. The program should checkpoint and exit with 0.

Processes that have a handler for SIGUSR1 get that signal too.
"""

PAUSED_FILE = "LAUNCHER_PAUSED_FILE"
"""A program that stops before its work is done creates this, so that exit status 0 is not taken for success."""

HEARTBEAT_FILE = "LAUNCHER_HEARTBEAT_FILE"
"""A program touches this whenever it makes progress. Hangs are looked for once it has."""

HEEDS_STOP_FILE = "LAUNCHER_HEEDS_STOP_FILE"
"""A program may write 1 here if it looks for the stop file, or 0 if it has nothing to save. `cancel` then knows
whether to wait, and need not judge by heartbeats."""

SHARED_STORAGE = "LAUNCHER_SHARED_STORAGE"
"""A back end sets this to 0 where the nodes do not see each other's files."""

NEEDS_GPU = "LAUNCHER_NEEDS_GPU"
"""An evaluation's run.sh sets this to 1 if it was planned for GPUs."""

# A back end may also set these, for the agent itself.

GROUP = "LAUNCHER_GROUP"
"""Agents join up only if this is equal, which keeps the survivors of a requeued job out of the new one."""

GROUP_SECRET = "LAUNCHER_GROUP_SECRET"
"""The agents prove to each other that they know this random value. Without it they share one through a file."""

ECHO_LOG = "LAUNCHER_ECHO_LOG"
"""0 keeps the log off the agent's own standard output."""

GRACE_SECONDS = "LAUNCHER_GRACE_SECONDS"
"""A node lives this long after SIGTERM. If it is set, the agent uses that time to let the program checkpoint."""

REJOIN_SECONDS = "LAUNCHER_REJOIN_SECONDS"
"""The agents wait this long for a lost node's replacement, where the cluster supplies one within the living job."""

RESTART_SOCKET = "LAUNCHER_RESTART_SOCKET"
"""This is an inherited socket's number. Before a restart the agent sends a byte and waits for one, so that a back
end whose nodes share no disk can bring their checkpoints together."""

ENFORCE_TIME_LIMIT = "LAUNCHER_ENFORCE_TIME_LIMIT"
"""1 makes the agent enforce the time limit, for a back end whose scheduler does not."""

NOTICES_FILE = "LAUNCHER_NOTICES_FILE"
"""A back end whose signals cannot be aimed at the agent adds lines to this file: `<group> warned <end>` when the
time limit is near (in seconds since 1970, if known), and `<group> ended <reason>` when the scheduler ends the job."""

GO_ON_FILE = "LAUNCHER_GO_ON_FILE"
"""The first node keeps this file for as long as the stage should go on in a new job, were this one to end.
It holds `if-preempted` after SIGTERM, which may be a cancellation as well, and `always` otherwise."""

FAULTY_NODE_FILE = "LAUNCHER_FAULTY_NODE_FILE"
"""If this is set, a hardware fault ends the job, and the first node and the faulty one write the latter's rank to this
file. Where agents wait for a replacement, only the faulty node's leaves."""

HELD_SINCE = "LAUNCHER_HELD_SINCE"
"""The job has held its nodes since this time, in seconds since 1970. By default that is since the agent's start."""

NOTIFIES = "LAUNCHER_NOTIFIES"
"""0 keeps the agent from sending the messages of `notify`, for a back end that sends them itself."""
