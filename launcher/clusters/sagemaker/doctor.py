"""Asks AWS for what a launch on SageMaker will need."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

from launcher.bootstrap.sagemaker.aws import AwsError, client, paged, trying_to
from launcher.bootstrap.sagemaker.layout import OPEN_ROLE, Manifest
from launcher.clusters.base import Finding
from launcher.clusters.sagemaker import account, images, limits, requests, sizing
from launcher.clusters.sagemaker.settings import KEY, JobsConfig
from launcher.plan import Plan
from validations.errors import LauncherError, UsageError


def diagnose(config: JobsConfig, plan: Plan) -> Iterator[Finding]:
    manifest = requests.manifest(config, plan)
    try:
        caller = account.Caller.find(manifest)
    except LauncherError as error:
        yield _failed("AWS credentials and a region", error, f"Sign in to AWS, and set {KEY}.region")
        return
    yield Finding("AWS credentials and a region", True, f"{caller.arn} in {caller.region}")
    cure = f"Set {KEY}.role to a role that trusts sagemaker.amazonaws.com"
    try:
        role = caller.execution_role(manifest)
    except LauncherError as error:
        role = OPEN_ROLE
        yield _failed("the execution role", error, cure)
    else:
        yield _check("the execution role", partial(_role, role, caller.region), cure)
    place = account.Place(caller.region, role, caller.output_path(manifest))
    cure = f"Set {KEY}.output_path to a bucket of yours in {caller.region}"
    yield _check("the bucket", partial(_bucket, caller, manifest), cure)
    if role != OPEN_ROLE:
        cure = "Ask for them; docs/sagemaker.md lists what each side needs"
        has_secret = bool(manifest.secrets) or any(job.nodes > 1 for job in plan.jobs)
        yield _check("permissions", partial(_permissions, caller, manifest, place, has_secret), cure)

    quotas = cache(partial(_quotas, caller.region))
    for job in plan.jobs:
        request = place.fill(json.dumps(requests.request(config, plan, job)))
        subject = f"{job.nodes} x {sizing.instance_type_of(config, job)} for {job.name}"
        cure = (
            "Raise it in the Service Quotas console under Amazon SageMaker, or choose another instance_type"
        )
        yield _check(subject, partial(_quota, request, quotas), cure)
        if config.inputs.s3:
            cure = f"Upload the data, or correct {KEY}.inputs.s3"
            yield _check(f"the channels of {job.name}", partial(_channels, request, caller.region), cure)
    image = plan.jobs[0].container
    if image != images.DEFAULT and (found := limits.ECR_IMAGE.fullmatch(image or "")):
        yield _check(
            "the image", partial(_image, found.groupdict(), caller.region), "Push it, or correct `container`"
        )


def _failed(subject: str, error: LauncherError, cure: str) -> Finding:
    if isinstance(error, AwsError):
        return Finding(subject, False, error.detail, error.cure or cure)
    return Finding(subject, False, str(error), cure)


def _check(subject: str, check: Callable[[], str], cure: str) -> Finding:
    """Runs a check, which returns a detail or raises. A launch does not need the right to run most of them."""
    try:
        return Finding(subject, True, check())
    except LauncherError as error:
        if isinstance(error, AwsError) and error.is_denial and subject != "the bucket":
            return Finding(subject, True, f"not checked: {error.detail}")
        return _failed(subject, error, cure)


def _role(arn: str, region: str) -> str:
    if not account.trusts_sagemaker(account.describe_role(arn.rpartition("/")[2], region)):
        raise UsageError(f"SageMaker may not assume {arn}")
    return arn


def _bucket(caller: account.Caller, manifest: Manifest) -> str:
    if not manifest.output_path and not caller.has_default_bucket():
        return f"{caller.default_bucket} will be created"
    bucket = caller.output_path(manifest).split("/")[2]
    with trying_to(f"use the bucket {bucket}"):
        region = client("s3", caller.region).head_bucket(Bucket=bucket).get("BucketRegion") or caller.region
    if region != caller.region:
        raise UsageError(f"{bucket} lies in {region}")
    return bucket


def _permissions(caller: account.Caller, manifest: Manifest, place: account.Place, has_secret: bool) -> str:
    """IAM's simulator judges the policies of the caller and of the execution role."""
    aws, where = f"arn:{caller.arn.split(':')[1]}", f"{caller.region}:{caller.account}"
    files = {
        f"{aws}:s3:::{place.output_path.removeprefix('s3://')}/{manifest.name}/*": [
            "s3:GetObject",
            "s3:PutObject",
        ]
    }
    start = {f"{aws}:sagemaker:{where}:training-job/{manifest.name}": ["sagemaker:CreateTrainingJob"]}
    of_caller, of_role = files | start, dict(files)
    if len(manifest.stages) > 1:
        pipeline = f"{aws}:sagemaker:{where}:pipeline/{manifest.name}"
        of_caller = files | {pipeline: ["sagemaker:CreatePipeline", "sagemaker:StartPipelineExecution"]}
        of_role |= start
    if has_secret:
        secret = f"{aws}:secretsmanager:{where}:secret:AmazonSageMaker-{manifest.name}"
        of_caller[secret], of_role[secret] = (
            ["secretsmanager:CreateSecret"],
            ["secretsmanager:GetSecretValue"],
        )
    principal = caller.arn if ":user/" in caller.arn else (caller.own_role() or {}).get("Arn")
    denied = _denied(place.role, of_role, caller.region)
    denied += _denied(principal, of_caller, caller.region) if principal else []
    if denied:
        raise UsageError("; ".join(denied))
    return "of the caller and the role" if principal else "of the role; the caller's are not checked"


def _denied(principal: str, wanted: Mapping[str, Sequence[str]], region: str) -> list[str]:
    with trying_to(f"simulate the policies of {principal}"):
        return [
            f"{principal} lacks {result['EvalActionName']}"
            for resource, actions in wanted.items()
            for result in client("iam", region).simulate_principal_policy(
                PolicySourceArn=principal, ActionNames=actions, ResourceArns=[resource]
            )["EvaluationResults"]
            # A policy with conditions cannot be judged without the real call.
            if result["EvalDecision"] != "allowed" and not result.get("MissingContextValues")
        ]


def _quotas(region: str) -> dict[str, float]:
    with trying_to("list the account's quotas"):
        found = paged(
            client("service-quotas", region),
            "list_service_quotas",
            "Quotas",
            ServiceCode="sagemaker",
            PaginationConfig={"PageSize": 100},
        )
        return {quota["QuotaName"]: quota["Value"] for quota in found}


def _quota(request: Mapping[str, Any], quotas: Callable[[], Mapping[str, float]]) -> str:
    resources = request["ResourceConfig"]
    if "TrainingPlanArn" in resources:
        return "from the training plan; not checked"
    usage = "spot training job usage" if "EnableManagedSpotTraining" in request else "training job usage"
    name = f"{resources.get('InstanceType')} for {usage}"
    if name not in quotas():
        return f"not checked: the region lists no quota '{name}'"
    detail = f"the quota '{name}' is {quotas()[name]:g}"
    if quotas()[name] < resources["InstanceCount"]:
        raise UsageError(detail)
    return detail


def _channels(request: dict[str, Any], region: str) -> str:
    if empty := account.empty_channels(request, region):
        raise UsageError(f"there is nothing under {', '.join(empty)}")
    return ""


def _image(image: Mapping[str, Any], region: str) -> str:
    if image["region"] != region:
        raise UsageError(f"it lies in {image['region']}, but jobs run in {region}")
    wanted = {"imageDigest": image["digest"]} if image["digest"] else {"imageTag": image["tag"] or "latest"}
    with trying_to("find the image"):
        client("ecr", region).describe_images(
            registryId=image["account"], repositoryName=image["repository"], imageIds=[wanted]
        )
    return str(image["repository"])
