"""Makes a run's folder name, and the narrower names that clusters want."""

import re
import secrets
import string
import unicodedata

_SUFFIX_LENGTH = 5
_LONGEST_FOLDER_BYTES = 100


def random_suffix() -> str:
    return "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(_SUFFIX_LENGTH))


def folder_name(name: str, suffix: str) -> str:
    """Keeps letters of any script, and turns what a shell, a scheduler or a mount list would trip over into dashes."""
    safe = re.sub(r"[^\w.-]+", "-", name).encode()[:_LONGEST_FOLDER_BYTES].decode(errors="ignore")
    return f"{safe.strip('.-') or 'run'}-{suffix}"


def dns_label(run_id: str, longest: int) -> str:
    """Returns lower-case letters, digits and inner dashes, which start with a letter and end in the run's suffix."""
    name, _, suffix = run_id.rpartition("-")
    latin = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    label = re.sub(r"[^a-z0-9]+", "-", latin).strip("-")
    if not label[:1].isalpha():
        label = f"run-{label}"
    return f"{label[: longest - len(suffix) - 1].rstrip('-')}-{suffix}"
