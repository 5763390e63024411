"""S3 as AWS runs it: certificates, proxies, roles, KMS keys and requester pays."""

import time
from contextlib import ExitStack
from datetime import timedelta

import pytest

from tests.store.starting import REPO, assert_starts, refusal, warnings
from tests.support.aws import KMS_DENIAL, ROLE, USER, aws_front
from tests.support.proxy import connect_proxy
from tests.support.tls import Authority
from tgi_py.store.sources import s3 as s3_source


@pytest.fixture
def url(s3, bucket, tiny):
    s3.upload(tiny, bucket, "name")
    return f"s3://{bucket}/name"


@pytest.fixture
def open_aws(s3, monkeypatch):
    """Starts an AWS, and points the AWS variables at it."""
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # for STS: botocore's own retries sleep

    def open_aws(tls=None, *, proxied=False):
        aws = stack.enter_context(aws_front(s3, tls))
        monkeypatch.setenv("AWS_ENDPOINT_URL", aws.url)
        if proxied:
            aws.proxy = stack.enter_context(connect_proxy(aws.url))
            monkeypatch.setenv("HTTPS_PROXY", aws.proxy.address)
        return aws

    with ExitStack() as stack:
        yield open_aws


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "ca.pem")


@pytest.fixture
def use_credentials(tmp_path, monkeypatch):
    """Has the credentials come from STS or from a container's endpoint."""

    def use(kind, aws):
        if kind == "keys":
            return
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.delenv(name)
        if kind == "container":
            monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{aws.url}/v1/credentials")
        elif kind == "web identity":
            (tmp_path / "token").write_text("a-service-account-token")
            monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
            monkeypatch.setenv("AWS_ROLE_ARN", ROLE)
        else:
            (tmp_path / "absent").write_text(
                f"[default]\nrole_arn={ROLE}\nsource_profile=default\n"
                "aws_access_key_id=a\naws_secret_access_key=b\n"
            )

    return use


@pytest.mark.parametrize(
    ("credentials", "proxied"),
    [
        ("keys", False),
        ("keys", True),
        ("web identity", True),
        ("profile", False),
        pytest.param("container", False, marks=pytest.mark.slow),  # botocore sleeps for 3 s
    ],
)
@pytest.mark.parametrize("flaw", ["another name", "unknown CA"])
def test_nothing_is_sent_to_a_server_with_a_bad_certificate(
    open_aws, authority, use_credentials, monkeypatch, flaw, credentials, proxied
):
    name = "other.example" if flaw == "another name" else "127.0.0.1"
    aws = open_aws(authority.server(name), proxied=proxied)
    if flaw == "another name":
        monkeypatch.setenv("AWS_CA_BUNDLE", authority.bundle)
    use_credentials(credentials, aws)
    message = refusal("s3://bucket/name", "s3-certificate")
    assert ("mismatch" if flaw == "another name" else "set AWS_CA_BUNDLE") in message
    assert aws.requests == []
    assert not proxied or aws.proxy.tunnels


@pytest.mark.parametrize(
    ("variable", "credentials"),
    [
        ("AWS_CA_BUNDLE", "web identity"),
        ("REQUESTS_CA_BUNDLE", "container"),
        ("SSL_CERT_FILE", "profile"),
    ],
)
def test_a_private_ca_is_trusted_through_a_proxy(
    open_aws, authority, use_credentials, url, tiny, monkeypatch, variable, credentials
):
    aws = open_aws(authority.server(), proxied=True)
    monkeypatch.setenv(variable, authority.bundle)
    use_credentials(credentials, aws)
    assert_starts(url, tiny, no_cache=True)
    assert aws.proxy.tunnels


def test_a_bundle_that_is_not_one_is_named(open_aws, authority, tmp_path, monkeypatch):
    open_aws(authority.server())
    (tmp_path / "bundle").write_text("not PEM")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "bundle"))
    assert str(tmp_path / "bundle") in refusal("s3://bucket/name", "bad-ca-bundle")


@pytest.mark.parametrize(
    ("credentials", "code", "words", "remedy"),
    [
        ("web identity", "AccessDenied", "Not authorized to perform sts:", "trust policy"),
        ("web identity", "InvalidIdentityToken", "No OpenIDConnect provider", "OIDC provider"),
        ("profile", "AccessDenied", f"{USER} is not authorized", "sts:AssumeRole in"),
    ],
)
def test_a_role_that_sts_denies_is_not_blamed_on_the_bucket(
    open_aws, use_credentials, caplog, credentials, code, words, remedy
):
    aws = open_aws()
    use_credentials(credentials, aws)
    aws.sts_errors = [(403, code, words)]
    message = refusal("s3://bucket/name", "s3-role-denied")
    assert words in message and remedy in message and "s3:ListBucket" not in message
    assert not any(record.exc_info for record in caplog.records)


def test_a_role_that_is_denied_at_its_renewal_is_named_too(open_aws, use_credentials, url):
    aws = open_aws()
    use_credentials("web identity", aws)
    aws.credentials_last = timedelta(minutes=1)  # so each call renews them
    aws.sts_errors = [None] + [(403, "AccessDenied", "Not authorized")] * 99
    assert "trust policy" in refusal(url, "s3-role-denied")


def test_a_missing_token_file_is_named(open_aws, use_credentials, tmp_path):
    use_credentials("web identity", open_aws())
    (tmp_path / "token").unlink()
    assert str(tmp_path / "token") in refusal("s3://bucket/name", "s3-bad-settings")


def test_an_outage_of_sts_is_waited_out_but_not_for_ever(
    open_aws, use_credentials, url, tiny, monkeypatch, caplog
):
    aws = open_aws()
    use_credentials("web identity", aws)
    aws.sts_errors = [(503, "ServiceUnavailable", ""), (400, "IDPCommunicationError", "")] * 3
    with monkeypatch.context() as impatient:
        impatient.setattr(s3_source, "CREDENTIAL_PATIENCE_SECONDS", 0)
        assert "503" in refusal(url, "s3-credentials-unreachable")
    assert_starts(url, tiny)
    (warning,) = warnings(caplog)
    assert "trying again" in warning


@pytest.mark.slow
def test_a_credential_endpoint_may_be_down_for_five_seconds(open_aws, use_credentials, url, tiny):
    aws = open_aws()
    use_credentials("container", aws)
    aws.credentials_down_until = time.monotonic() + 5
    assert_starts(url, tiny)


def test_a_refusal_quotes_aws_and_gives_its_own_remedy(open_aws, url):
    aws = open_aws()
    denied = f"{USER} is not authorized to perform: s3:GetObject with an explicit deny in a policy"
    for error, code, remedy in [
        ((403, "AccessDenied", KMS_DENIAL), "s3-access-denied", "grant them kms:Decrypt on"),
        ((403, "AccessDenied", denied), "s3-access-denied", "lift the deny of s3:GetObject"),
        ((400, "KMS.DisabledException", "key/1234 is disabled"), "s3-refused", "is enabled"),
        ((403, "InvalidObjectState", "Not valid for the class"), "s3-refused", "restore-object"),
        ((403, "RequestTimeTooSkewed", "The difference is too large"), "s3-refused", "clock"),
    ]:
        aws.read_error = error
        message = refusal(url, code)
        assert error[2] in message and remedy in message and "grant them s3:" not in message


def test_requester_pays_is_suggested_and_can_be_switched_on(
    open_aws, url, s3, bucket, hub, tiny, large, monkeypatch
):
    open_aws().requester_pays = True
    assert "AWS_REQUEST_PAYER=requester" in refusal(url, "s3-access-denied")
    monkeypatch.setenv("AWS_REQUEST_PAYER", "yes")
    assert "AWS_REQUEST_PAYER" in refusal(url, "s3-bad-settings")
    monkeypatch.setenv("AWS_REQUEST_PAYER", "requester")
    assert_starts(url, tiny, no_cache=True)
    hub.add(REPO, large)
    assert_starts(REPO, large, s3_mirror=f"s3://{bucket}")
    assert "models--org--name/refs/main" in s3.keys(bucket)
