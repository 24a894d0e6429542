"""`prepare_aws.py` against moto, in this process."""

import runpy
import time
from pathlib import Path

import pytest
from botocore.client import BaseClient
from botocore.exceptions import ClientError
from moto import mock_aws

SCRIPT = Path(__file__).parents[2] / "cluster/prepare_aws.py"


@pytest.mark.slow
@pytest.mark.parametrize("vcpus", [0, 16])
def test_it_waits_until_ec2_knows_the_profile_and_warns_of_no_quota(monkeypatch, capsys, vcpus):
    call, slept = BaseClient._make_api_call, []

    def new_account(client, operation, arguments):
        if operation == "RunInstances" and len(slept) < 3:
            error = {"Code": "InvalidParameterValue", "Message": "Invalid IAM Instance Profile name"}
            raise ClientError({"Error": error}, operation)
        if operation == "GetServiceQuota":
            return {"Quota": {"Value": float(vcpus)}}
        return call(client, operation, arguments)

    monkeypatch.setattr(BaseClient, "_make_api_call", new_account)
    monkeypatch.setattr(time, "sleep", slept.append)
    with mock_aws():
        filled = runpy.run_path(SCRIPT)["prepare"]("us-west-2", "my-sweeps", "203.0.113.7/32", "ami-12c6146b")
    assert len(slept) == 3 and "s3://my-sweeps" in filled
    assert ("no worker can start" in capsys.readouterr().err) == (vcpus == 0)
