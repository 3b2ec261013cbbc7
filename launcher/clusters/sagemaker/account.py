"""Settles the region, role and bucket that the config left open, by asking AWS who is calling."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Any

from launcher.bootstrap.sagemaker import layout
from launcher.bootstrap.sagemaker.aws import AwsError, client, session, trying_to
from launcher.bootstrap.sagemaker.layout import Manifest
from launcher.clusters.sagemaker import images
from validations.errors import UsageError

ROLE_VARIABLE = "SAGEMAKER_ROLE_ARN"


@dataclass(frozen=True)
class Place:
    region: str
    role: str
    output_path: str

    def fill(self, request: str) -> dict[str, Any]:
        """Returns the request in this text, with what was left open in it."""
        for blank, value in (
            (layout.OPEN_REGISTRY, images.registry(self.region)),
            (layout.OPEN_REGION, self.region),
            (layout.OPEN_ROLE, self.role),
            (layout.OPEN_OUTPUT_PATH, self.output_path),
        ):
            request = request.replace(blank, json.dumps(value)[1:-1])
        return dict(json.loads(request))


@dataclass(frozen=True)
class Caller:
    region: str
    account: str
    arn: str

    @classmethod
    def find(cls, manifest: Manifest) -> Caller:
        with trying_to("sign in to AWS"):
            region = manifest.region or os.environ.get("AWS_REGION") or session().region_name
            if not region:
                raise UsageError(
                    "no AWS region is set. Set cluster.sm_jobs_config.region, or export AWS_REGION and submit again."
                )
            identity = client("sts", region).get_caller_identity()
        return cls(region, identity["Account"], identity["Arn"])

    @property
    def default_bucket(self) -> str:
        return f"sagemaker-{self.region}-{self.account}"

    def output_path(self, manifest: Manifest) -> str:
        return manifest.output_path or f"s3://{self.default_bucket}/recipe-launcher"

    def own_role(self) -> Any:
        """Returns IAM's description of the role that is calling, if one is and it may be read."""
        if ":assumed-role/" not in self.arn:
            return None
        try:
            return describe_role(self.arn.split("/")[1], self.region)
        except AwsError as error:
            if error.is_denial or error.is_absence:
                return None
            raise

    def execution_role(self, manifest: Manifest) -> str:
        if given := manifest.role or os.environ.get(ROLE_VARIABLE):
            return given
        if (own := self.own_role()) and trusts_sagemaker(own):
            return str(own["Arn"])
        raise UsageError(
            f"SageMaker needs an execution role, and {self.arn} is none. "
            f"Set cluster.sm_jobs_config.role to its ARN, or export {ROLE_VARIABLE} and submit again."
        )

    def has_default_bucket(self) -> bool:
        # Its name can be guessed, so it must be this account's own.
        with trying_to(f"use the bucket {self.default_bucket}", absent_ok=True):
            client("s3", self.region).head_bucket(
                Bucket=self.default_bucket, ExpectedBucketOwner=self.account
            )
            return True
        return False

    def settle(self, manifest: Manifest) -> Place:
        """Returns where the run goes, and makes the default bucket if that is used and missing."""
        place = Place(self.region, self.execution_role(manifest), self.output_path(manifest))
        if not manifest.output_path and not self.has_default_bucket():
            where = {"CreateBucketConfiguration": {"LocationConstraint": self.region}}
            with trying_to(f"create the bucket {self.default_bucket}"):
                client("s3", self.region).create_bucket(
                    Bucket=self.default_bucket, **({} if self.region == "us-east-1" else where)
                )
        return place


def describe_role(name: str, region: str) -> Any:
    with trying_to(f"read the role {name}"):
        return client("iam", region).get_role(RoleName=name)["Role"]


def trusts_sagemaker(role: Any) -> bool:
    return "sagemaker.amazonaws.com" in json.dumps(role["AssumeRolePolicyDocument"])


def empty_channels(request: dict[str, Any], region: str) -> list[str]:
    """Returns the addresses of the user's S3 channels that hold nothing, for which SageMaker would fail the job."""
    empty = []
    for channel in request["InputDataConfig"]:
        uri = channel["DataSource"].get("S3DataSource", {}).get("S3Uri", "")
        is_ours = channel["ChannelName"] in (layout.CODE_CHANNEL, layout.DATA_CHANNEL)
        if uri.startswith("s3://") and not is_ours and f"/{layout.RECIPES}/" not in uri:
            bucket, _, prefix = uri[len("s3://") :].partition("/")
            try:
                with trying_to(f"list {uri}"):
                    found = client("s3", region).list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=1)
                empty += [] if found.get("Contents") else [uri]
            except AwsError as error:
                # The execution role may read what the caller may not.
                if not error.is_denial:
                    raise
    return empty
