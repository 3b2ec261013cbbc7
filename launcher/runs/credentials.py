"""Tells files that hold credentials from code, by their names and by what they begin with."""

import re
from pathlib import Path

from validations.secret_forms import holds_credential

FOLDERS = frozenset({".ssh", ".aws", ".azure", ".gnupg", ".kube", ".docker", ".secrets"})

_CODE = frozenset({".py", ".sh"})
_DATA = frozenset({".jsonl", ".tsv", ".parquet", ".arrow"})
"""A corpus may quote a key, and must not lose a file for that."""
_NAME = re.compile(
    r"""
      id_(rsa|dsa|ecdsa|ed25519)([-_]\w+)?(\.(bak|old))?
    | .*\.env | \.envrc | \.env[._-](?!.*(example|sample|template)$).*
    | [._]netrc | \.(git-credentials|pypirc|npmrc|pgpass|s3cfg|boto|htpasswd|my\.cnf|dockercfg|vault-token)
    | \.?(.*[._-])?credentials(\.(json|csv|ya?ml|toml|ini|txt))?
    | \.?secrets?(\.(json|ya?ml|toml|ini|txt))? | client_secret.*\.json | kaggle\.json | .*accesskeys\.csv
    | \.?((hf|hub|github|access|api|auth|wandb)[_-]?)?token(\.(txt|json))? | \.?(\w+_)?(api_?key|password)(\.txt)?
    | (.*\.)?kubeconfig | .*\.(p12|pfx|jks|keystore|ppk|keytab)
    """,
    re.IGNORECASE | re.VERBOSE,
)
_HEAD_BYTES = 16384


def is_credential(file: Path) -> bool:
    """Returns whether the file holds a credential, or raises OSError. Code never does: the script needs it to run."""
    if file.suffix in _CODE:
        return False
    if _NAME.fullmatch(file.name):
        return True
    if file.is_symlink() and (_NAME.fullmatch((real := file.resolve()).name) or real.parent.name in FOLDERS):
        return True
    if file.suffix in _DATA:
        return False
    with file.open("rb") as opened:
        head = opened.read(_HEAD_BYTES).decode("latin-1")
    return holds_credential(head)
