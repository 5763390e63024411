"""A real S3 server on the loopback: MinIO where it is installed, else moto's.

with s3_server() as s3:
    bucket = s3.new_bucket()
    s3.upload(folder, bucket, "org/name")
    serve(f"s3://{bucket}/org/name", env=s3.env)
"""

import http.client
import json
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from contextlib import closing, contextmanager
from pathlib import Path

import boto3

from tests.support.server import ROOT, free_port, wait_for

KEY, SECRET = "testkey", "testsecret"


class S3:
    """A running S3 server: its address, a client, and helpers that fill it."""

    def __init__(self, url, checks_credentials):
        self.url = url
        self.checks_credentials = checks_credentials  # moto lets anyone in
        self.env = {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.client = self.client_of("s3")
        # After an empty body sent with this header, MinIO holds the connection for 30 s.
        self.client.meta.events.register("before-send.s3.PutObject", _drop_expect)

    def client_of(self, service):
        session = boto3.Session(KEY, SECRET, region_name="us-east-1")
        return session.client(service, endpoint_url=self.url)

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        return name

    def put(self, bucket, key, data):
        self.client.put_object(Bucket=bucket, Key=key, Body=data)

    def upload(self, folder, bucket, prefix="", *, follow_links=True):
        """Copies as `aws s3 sync` does."""
        for path in Path(folder).rglob("*"):
            if path.is_file() and (follow_links or not path.is_symlink()):
                key = f"{prefix}/{path.relative_to(folder)}".lstrip("/")
                self.put(bucket, key, path.read_bytes())

    def keys(self, bucket):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket)
        return {item["Key"] for page in pages for item in page.get("Contents", ())}

    def make_public(self, bucket, *actions):
        resources = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
        rule = {"Effect": "Allow", "Principal": "*", "Action": actions, "Resource": resources}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        self.client.put_bucket_policy(Bucket=bucket, Policy=policy)


def _drop_expect(request, **_):
    request.headers.pop("Expect", None)


def find_minio():
    return shutil.which("minio", path=ROOT / ".tools/minio/bin") or shutil.which("minio")


@contextmanager
def s3_server():
    port, minio = free_port(), find_minio()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        if minio:
            command = [minio, "server", "--address", f"127.0.0.1:{port}"]
            command += ["--certs-dir", f"{folder}/certs", f"{folder}/data"]
        variables = {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
        }
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env=os.environ | variables, **quiet) as process:
            try:
                wait_for(lambda: _is_up(process, port, "/minio/health/cluster" if minio else "/"))
                yield S3(f"http://127.0.0.1:{port}", checks_credentials=bool(minio))
            finally:
                process.kill()


def _is_up(process, port, path):
    assert process.poll() is None, "the S3 server exited"
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port, 30)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status == 200
    except OSError:
        return False
