"""Names the default images. SageMaker pulls from private ECR registries, so they are AWS's Deep Learning Containers."""

from __future__ import annotations

from launcher.clusters.image import NEURON_TAG

DEFAULT = "AWS's PyTorch image"

BY_DEVICE = {
    # Their torch must be the one in constraints.txt, or pip replaces it at every start.
    "gpu": "pytorch:2.13.0-cu133-amzn2023-sagemaker",
    "cpu": "pytorch:2.13.0-cpu-amzn2023-sagemaker",
    "trainium": NEURON_TAG,
}
TOO_OLD = ("K80", "M60", "V100")
"""CUDA 13 has dropped these GPUs."""

_USUAL_ACCOUNT = "763104351884"
_ACCOUNTS = {
    "af-south-1": "626614931356", "ap-east-1": "871362719292", "ap-east-2": "975050140332",
    "ap-northeast-3": "364406365360", "ap-south-2": "772153158452", "ap-southeast-3": "907027046896",
    "ap-southeast-4": "457447274322", "ap-southeast-5": "550225433462", "ap-southeast-6": "633930458069",
    "ap-southeast-7": "590183813437", "ca-west-1": "204538143572", "cn-north-1": "727897471807",
    "cn-northwest-1": "727897471807", "eu-central-2": "380420809688", "eu-south-1": "692866216735",
    "eu-south-2": "503227376785", "il-central-1": "780543022126", "me-central-1": "914824155844",
    "me-south-1": "217643126080", "mx-central-1": "637423239942", "us-gov-east-1": "446045086412",
    "us-gov-west-1": "442386744353",
}  # fmt: skip


def registry(region: str) -> str:
    domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
    return f"{_ACCOUNTS.get(region, _USUAL_ACCOUNT)}.dkr.ecr.{region}.{domain}"
