"""A run knows the account and the region that it went to. The service is moto."""

import pytest

from launcher import api
from launcher.bootstrap.sagemaker import aws
from launcher.clusters.sagemaker.account import Place
from launcher.clusters.sagemaker.journal import JOURNAL, Journal
from launcher.runs.run import Run
from launcher.verbs import control
from tests.support.sagemaker import ACCOUNT, THIS_PYTHON

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("moto")]


def written(launcher):
    return Run.open(launcher.dry_run(*ACCOUNT, *THIS_PYTHON, *launcher.script("")))


def test_another_accounts_credentials_are_refused(launcher):
    run = control.submit(written(launcher))
    file = run.folder / JOURNAL
    file.write_text(file.read_text().replace("123456789012", "210987654321"))
    run.set_job_id("training", "unknown-to-this-account")
    for verb in (api.status, api.cancel, api.resume):
        with pytest.raises(api.ClusterError, match="went to the AWS account 210987654321"):
            verb(run)
    assert not run.cancelled


def test_the_secret_of_a_failed_try_is_deleted_in_its_own_region(launcher):
    run, elsewhere = written(launcher), aws.client("secretsmanager", "eu-west-1")
    elsewhere.create_secret(Name="left", SecretString="{}")
    Journal(Place("eu-west-1", "role", "s3://other"), secret="left").write(run.folder)
    control.submit(run)
    assert elsewhere.list_secrets()["SecretList"] == []
