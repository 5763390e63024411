"""What AWS does and MinIO does not, in front of the test S3: TLS, STS, KMS and requester pays.

with aws_front(s3, tls=authority.server()) as aws:
    aws.requester_pays = True
    serve(f"s3://{bucket}", env=s3.env | {"AWS_ENDPOINT_URL": aws.url})

The messages are those of AWS's documentation.
"""

import json
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs

import aiohttp
from aiohttp import web
from yarl import URL

from tests.support.loopback import serve_app
from tests.support.s3 import KEY, SECRET

ROLE = "arn:aws:iam::111122223333:role/serve"
USER = "User: arn:aws:sts::111122223333:assumed-role/serve/pod"
KMS_DENIAL = (
    f"{USER} is not authorized to perform: kms:Decrypt on resource: "
    "arn:aws:kms:us-east-1:111122223333:key/1234abcd because no identity-based policy allows the "
    "kms:Decrypt action"
)


def _error(status, code, message):
    return f"<Error><Code>{code}</Code><Message>{message}</Message></Error>", status


def _xml(text, status=200):
    return web.Response(status=status, text=text, content_type="text/xml")


class AwsFront:
    """S3, STS and a container's credential endpoint at one URL. A test may change the fields."""

    def __init__(self, s3):
        self._s3 = s3
        self.url = ""
        self.requests = []  # the headers of each that got through TLS
        self.requester_pays = False
        self.read_error = None  # (status, code, message) for GetObject, as a KMS key gives
        self.sts_errors = []  # (status, code, message) for the next calls; None passes
        self.credentials_down_until = 0.0  # by time.monotonic()
        self.credentials_last = timedelta(hours=1)

    def _credentials(self, token_field):
        expiry = (datetime.now(UTC) + self.credentials_last).strftime("%Y-%m-%dT%H:%M:%SZ")
        return {
            "AccessKeyId": KEY,
            "SecretAccessKey": SECRET,
            token_field: "",
            "Expiration": expiry,
        }

    def _sts(self, action):
        if self.sts_errors and (failure := self.sts_errors.pop(0)):
            error, status = _error(*failure)
            return _xml(f"<ErrorResponse>{error}</ErrorResponse>", status)
        fields = "".join(f"<{k}>{v}</{k}>" for k, v in self._credentials("SessionToken").items())
        user = f"<AssumedRoleUser><Arn>{ROLE}</Arn></AssumedRoleUser>"
        result = f"<{action}Result><Credentials>{fields}</Credentials>{user}</{action}Result>"
        return _xml(f"<{action}Response>{result}</{action}Response>")

    async def _handle(self, request):
        self.requests.append(request.headers)
        body = await request.read()
        if request.path == "/v1/credentials":
            if time.monotonic() < self.credentials_down_until:
                request.transport.abort()
            return web.Response(text=json.dumps(self._credentials("Token")))
        if request.method == "POST" and request.path == "/":
            return self._sts(parse_qs(body.decode())["Action"][0])
        if self.requester_pays and not (
            request.headers.get("x-amz-request-payer") == "requester"
            and "x-amz-request-payer" in request.headers.get("Authorization", "")
        ):
            return _xml(*_error(403, "AccessDenied", "Access Denied"))
        if self.read_error and request.method == "GET" and "list-type" not in request.query:
            return _xml(*_error(*self.read_error))
        return await self._forward(request, body)

    async def _forward(self, request, body):
        """The Host header stays, so S3 checks the signature as the client made it."""
        url = URL(self._s3.url + request.raw_path, encoded=True)
        headers = {name: value for name, value in request.headers.items() if name != "Expect"}
        async with aiohttp.request(
            request.method, url, headers=headers, data=body or None
        ) as reply:
            kept = {k: v for k, v in reply.headers.items() if k != "Transfer-Encoding"}
            return web.Response(status=reply.status, body=await reply.read(), headers=kept)

    def _app(self):
        app = web.Application(client_max_size=64 << 20)
        app.router.add_route("*", "/{path:.*}", self._handle)
        return app


@contextmanager
def aws_front(s3, tls=None):
    front = AwsFront(s3)
    with serve_app(front._app(), tls) as [front.url]:
        yield front
