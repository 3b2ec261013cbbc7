"""Reads from ECR how an image starts. Our entry point replaces the image's, and no container can see its own."""

from __future__ import annotations

import json
import re
import urllib.request
from typing import Any

from launcher.bootstrap.sagemaker.aws import AwsError, client, trying_to
from validations.errors import ClusterError, UsageError

_IN_ECR = re.compile(
    r"(?P<account>\d{12})\.dkr\.ecr(?:-fips)?\.(?P<region>[a-z0-9-]+)\.[a-z0-9.]+/"
    r"(?P<repository>[^:@]+)(?::(?P<tag>[^@]+))?(?:@(?P<digest>.+))?"
)
_MEDIA_TYPES = [
    *(f"application/vnd.docker.distribution.manifest{kind}.v2+json" for kind in ("", ".list")),
    *(f"application/vnd.oci.image.{kind}.v1+json" for kind in ("manifest", "index")),
]
_SECONDS = 60
_WITHOUT_IT = (
    "To start the trainer as on other back ends, add recipes.external_trainer.image_entry_point=false"
)


def start_of(image: str) -> dict[str, Any]:
    """Returns the `command` and `folder` of `docker run IMAGE train`, which is how SageMaker starts a training job."""
    if not (name := _IN_ECR.fullmatch(image)):
        raise UsageError(
            f"container: {image} is not in ECR, so its entry point cannot be read. {_WITHOUT_IT}."
        )
    try:
        with trying_to(f"read the entry point of {image}"):
            config = _config(name)
    except AwsError as error:
        raise ClusterError(f"{error} {_WITHOUT_IT}.") from error
    except (OSError, ValueError, LookupError) as error:
        raise ClusterError(f"cannot read the entry point of {image}: {error}. {_WITHOUT_IT}.") from error
    return {
        "command": [*(config.get("Entrypoint") or ()), "train"],
        "folder": config.get("WorkingDir") or "/",
    }


def _config(name: re.Match[str]) -> Any:
    ecr, place = (
        client("ecr", name["region"]),
        {"registryId": name["account"], "repositoryName": name["repository"]},
    )

    def manifest(**which: str) -> Any:
        answer = ecr.batch_get_image(**place, imageIds=[which], acceptedMediaTypes=_MEDIA_TYPES)
        if not answer["images"]:
            raise UsageError(f"container: ECR has no image {name[0]}. Check its tag.")
        return json.loads(answer["images"][0]["imageManifest"])

    found = (
        manifest(imageDigest=name["digest"]) if name["digest"] else manifest(imageTag=name["tag"] or "latest")
    )
    if "manifests" in found:
        # An index also lists attestations, whose system is "unknown".
        builds = [one for one in found["manifests"] if one.get("platform", {}).get("os") != "unknown"]
        builds.sort(key=lambda one: one.get("platform", {}).get("architecture") != "amd64")
        found = manifest(imageDigest=builds[0]["digest"])
    address = ecr.get_download_url_for_layer(**place, layerDigest=found["config"]["digest"])["downloadUrl"]
    with urllib.request.urlopen(address, timeout=_SECONDS) as answer:
        return json.load(answer)["config"]
