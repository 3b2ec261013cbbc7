"""A run's folder name, and the narrower names that clusters want."""

import re
import secrets
import string
import unicodedata

_SUFFIX_LENGTH = 5
_LONGEST_FOLDER_BYTES = 100


def random_suffix() -> str:
    return "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(_SUFFIX_LENGTH))


def folder_name(name: str, suffix: str) -> str:
    """Letters of any script stay. What a shell, a scheduler or a mount list would trip over becomes a dash."""
    safe = re.sub(r"[^\w.-]+", "-", name).encode()[:_LONGEST_FOLDER_BYTES].decode(errors="ignore")
    return f"{safe.strip('.-') or 'run'}-{suffix}"


def dns_label(run_id: str, longest: int) -> str:
    """Lower-case letters, digits and inner dashes, starting with a letter and ending in the run's random suffix."""
    name, _, suffix = run_id.rpartition("-")
    latin = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    label = re.sub(r"[^a-z0-9]+", "-", latin).strip("-")
    if not label[:1].isalpha():
        label = f"run-{label}"
    return f"{label[: longest - len(suffix) - 1].rstrip('-')}-{suffix}"
