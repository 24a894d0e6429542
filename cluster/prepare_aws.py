"""Creates the bucket, security group and roles that cluster.yaml needs, and prints that file filled in.

python cluster/prepare_aws.py --region REGION --bucket NAME --ssh-from CIDR > my-cluster.yaml

Run it again to let another network in. It deletes nothing.
"""

import argparse
import hashlib
import ipaddress
import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import boto3
from botocore.exceptions import BotoCoreError, ClientError

TEMPLATE = Path(__file__).resolve().parents[1] / "cluster.yaml"
IMAGE_PARAMETER = "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
#: "All G and VT Spot Instance Requests", in vCPUs.
SPOT_QUOTA = "L-3819A6DF"
WORKER_VCPUS = 4
IAM_SECONDS = 120


@contextmanager
def unless(code: str) -> Iterator[None]:
    """Passes over the error which says that the work is done already."""
    try:
        yield
    except ClientError as error:
        if error.response["Error"]["Code"] != code:
            raise


def create_bucket(aws: boto3.Session, bucket: str) -> None:
    """A new bucket is private. One region must not be named."""
    place = {"CreateBucketConfiguration": {"LocationConstraint": aws.region_name}}
    with unless("BucketAlreadyOwnedByYou"):
        aws.client("s3").create_bucket(Bucket=bucket, **({} if aws.region_name == "us-east-1" else place))


def create_security_group(aws: boto3.Session, name: str, ssh_from: str) -> str:
    """In the default VPC. Its members reach one another; all else that gets in is SSH from one network."""
    ec2 = aws.client("ec2")
    with unless("InvalidGroup.Duplicate"):
        ec2.create_security_group(GroupName=name, Description="bisweep's cluster")
    group = ec2.describe_security_groups(GroupNames=[name])["SecurityGroups"][0]["GroupId"]
    members = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}
    ssh = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": ssh_from}]}
    for rule in (members, ssh):
        with unless("InvalidPermission.Duplicate"):
            ec2.authorize_security_group_ingress(GroupId=group, IpPermissions=[rule])
    return group


def create_profile(aws: boto3.Session, name: str, *statements: dict[str, Any]) -> str:
    """An instance profile and its role, both called `name`. Returns the role's ARN."""
    iam = aws.client("iam")
    trust = {"Action": "sts:AssumeRole", "Principal": {"Service": "ec2.amazonaws.com"}}
    with unless("EntityAlreadyExists"):
        iam.create_role(RoleName=name, AssumeRolePolicyDocument=allowing(trust))
    iam.put_role_policy(RoleName=name, PolicyName="bisweep", PolicyDocument=allowing(*statements))
    with unless("EntityAlreadyExists"):
        iam.create_instance_profile(InstanceProfileName=name)
    if not iam.get_instance_profile(InstanceProfileName=name)["InstanceProfile"]["Roles"]:
        iam.add_role_to_instance_profile(InstanceProfileName=name, RoleName=name)
    return iam.get_role(RoleName=name)["Role"]["Arn"]


def wait_for_profile(aws: boto3.Session, name: str, image: str) -> None:
    """EC2 hears of a new profile some seconds after IAM has it, and until then `ray up` would fail."""
    for _ in range(IAM_SECONDS):
        try:
            aws.client("ec2").run_instances(
                DryRun=True, ImageId=image, MinCount=1, MaxCount=1, IamInstanceProfile={"Name": name}
            )
        except ClientError as error:  # a dry run always raises
            if "instance profile" not in str(error).lower():
                return
        time.sleep(1)
    sys.exit(f"prepare_aws: EC2 does not know the instance profile {name} yet. Run this again.")


def warnings(aws: boto3.Session) -> Iterator[str]:
    with suppress(ClientError):  # the account may not be allowed to read its quotas
        quota = aws.client("service-quotas").get_service_quota(ServiceCode="ec2", QuotaCode=SPOT_QUOTA)
        if (vcpus := quota["Quota"]["Value"]) < WORKER_VCPUS:
            yield (
                f"no worker can start: the quota of spot G instances in {aws.region_name} is {vcpus:g} "
                f"vCPUs, and each needs {WORKER_VCPUS}. Ask AWS to raise {SPOT_QUOTA}, under Service Quotas."
            )
    for marker in TEMPLATE.parent.glob("*/pyvenv.cfg"):
        yield f"`ray up` reads every file of the checkout, so keep {marker.parent} elsewhere"


def allowing(*statements: dict[str, Any]) -> str:
    return json.dumps(
        {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **rule} for rule in statements]}
    )


def prepare(region: str, bucket: str, ssh_from: str, image: str | None) -> str:
    aws = boto3.Session(region_name=region)
    image = image or aws.client("ssm").get_parameter(Name=IMAGE_PARAMETER)["Parameter"]["Value"]
    name = (
        f"bisweep-{hashlib.sha256(bucket.encode()).hexdigest()[:8]}"  # a bucket's name is too long for a role
    )
    create_bucket(aws, bucket)
    objects = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
    storage = {
        "Action": ["s3:ListBucket", "s3:GetBucketLocation", *objects],
        "Resource": [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"],
    }
    worker_role = create_profile(aws, f"{name}-worker", storage)
    instances = [f"ec2:{verb}Instances" for verb in ("Run", "Start", "Stop", "Terminate")]
    autoscaling = [
        {"Action": ["ec2:Describe*", "ec2:CreateTags", *instances], "Resource": "*"},
        {"Action": "iam:PassRole", "Resource": worker_role},
        {  # an account's first spot instance needs it
            "Action": "iam:CreateServiceLinkedRole",
            "Resource": "*",
            "Condition": {"StringEquals": {"iam:AWSServiceName": "spot.amazonaws.com"}},
        },
    ]
    create_profile(aws, f"{name}-head", storage, *autoscaling)
    wait_for_profile(aws, f"{name}-head", image)
    for warning in warnings(aws):
        print(f"warning: {warning}", file=sys.stderr)
    values = {
        "AWS_REGION": region,
        "BUCKET_NAME": bucket,
        "IMAGE_ID": image,
        "HEAD_PROFILE": f"{name}-head",
        "WORKER_PROFILE": f"{name}-worker",
        "SECURITY_GROUP_ID": create_security_group(aws, name, ssh_from),
    }
    text = TEMPLATE.read_text(encoding="utf-8")
    for blank, value in values.items():
        text = text.replace(blank, value)
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--region", required=True)
    add("--bucket", required=True, help="for checkpoints and MLflow's artifacts")
    add(
        "--ssh-from",
        required=True,
        type=ipaddress.IPv4Network,
        metavar="CIDR",
        help="your address or network",
    )
    add("--image", metavar="AMI", help="default: AWS's latest Ubuntu 24.04 with NVIDIA's driver")
    given = parser.parse_args()
    try:
        print(prepare(given.region, given.bucket, str(given.ssh_from), given.image), end="")
    except (BotoCoreError, ClientError) as error:
        sys.exit(f"prepare_aws: {error}")


if __name__ == "__main__":
    main()
