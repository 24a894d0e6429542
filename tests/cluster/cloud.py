"""Serves moto as AWS, and keeps a JSON file of its EC2 instances up to date. Arguments: host, file."""

import json
import logging
import sys
import time
from pathlib import Path

import boto3
from moto.ec2.models.instances import Instance
from moto.server import ThreadedMotoServer

# Ray knows a spot instance by its request's id, which EC2 gives and moto leaves out.
Instance.spot_instance_request_id = property(lambda self: f"sir-{self.id}" if self.lifecycle else None)

host, path = sys.argv[1], Path(sys.argv[2])
logging.getLogger("werkzeug").setLevel(logging.ERROR)
ThreadedMotoServer(host, 4566).start()
ec2 = boto3.client("ec2", region_name="us-west-2", endpoint_url=f"http://{host}:4566")
while True:
    instances = [found for batch in ec2.describe_instances()["Reservations"] for found in batch["Instances"]]
    groups = ec2.describe_security_groups()["SecurityGroups"]
    path.with_suffix(".new").write_text(json.dumps({"instances": instances, "groups": groups}, default=str))
    path.with_suffix(".new").replace(path)
    time.sleep(3)
