"""Turns boto's errors into faults that give AWS's own message and the remedy."""

import re

import aiohttp
from botocore import exceptions as boto

from tgi_py.errors import Fault, FileChanged
from tgi_py.store.errors import (
    S3AccessDenied,
    S3BadSettings,
    S3NoBucket,
    S3NoCredentials,
    S3Refused,
    S3RoleDenied,
    S3UnknownKey,
    S3Untrusted,
    S3WrongSecret,
)
from tgi_py.store.sources.network import certificate_problem, certificate_remedy, quoted

BOTO_ERRORS = (
    boto.BotoCoreError,
    boto.ClientError,
    aiohttp.ClientError,
    ConnectionError,
    TimeoutError,
)
_NETWORK = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError)
_TRANSIENT_CODES = {
    "RequestTimeout",
    "Throttling",
    "ThrottlingException",
    "KMS.ThrottlingException",
    "IDPCommunicationError",
}
_CREDENTIAL_OPERATIONS = ("AssumeRole", "GetRoleCredentials", "CreateToken")
_PERMISSIONS = {"list": "s3:ListBucket", "read": "s3:GetObject", "write": "s3:PutObject"}
_REMEDIES = {
    "RequestTimeTooSkewed": "set this machine's clock",
    "InvalidObjectState": "restore the object from its archive with `aws s3api restore-object`",
    "PermanentRedirect": "set AWS_REGION to the bucket's region",
    "AuthorizationHeaderMalformed": "set AWS_REGION to the bucket's region",
    "IllegalLocationConstraintException": "set AWS_REGION to the bucket's region",
}


def status_of(error: boto.ClientError) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def _code_and_message(error: boto.ClientError) -> tuple[str, str]:
    details = error.response.get("Error", {})
    return quoted(details.get("Code"), 100), quoted(details.get("Message") or "no message")


def is_about_credentials(error: Exception) -> bool:
    """Whether the error comes from getting credentials, which any call may have to do first."""
    operation = getattr(error, "operation_name", "")
    return isinstance(error, boto.CredentialRetrievalError) or operation.startswith(
        _CREDENTIAL_OPERATIONS
    )


def transient_reason(error: Exception) -> str | None:
    """A few words on an error that is worth a retry, and None for any other."""
    if certificate_problem(error):
        return None
    if isinstance(error, boto.ClientError):
        status, (code, _) = status_of(error), _code_and_message(error)
        is_transient = status >= 500 or status in (408, 429) or code in _TRANSIENT_CODES
        return f"it answered {status} {code}" if is_transient else None
    if isinstance(error, boto.CredentialRetrievalError):
        is_endpoint = error.kwargs.get("provider") == "container-role"
        is_refusal = re.search(r"non 200 response 4(?!08|29)", str(error))
        return quoted(error, 300) if is_endpoint and not is_refusal else None
    if isinstance(error, _NETWORK) or not isinstance(error, boto.BotoCoreError):
        return type(error).__name__
    return None


def setup_fault(error: Exception) -> Fault | None:
    """The fault for a lasting error that comes before any answer of S3's. None for an answer."""
    if problem := certificate_problem(error):
        url = getattr(error, "kwargs", {}).get("endpoint_url")
        host = url.split("/")[2].rpartition("@")[2] if url else "the credential endpoint"
        return S3Untrusted(
            f"The certificate of {host} was refused ({problem}), so nothing was sent to it",
            certificate_remedy(problem, "AWS_CA_BUNDLE"),
        )
    if not isinstance(error, boto.ClientError):
        return bad_settings(error)
    if not is_about_credentials(error):
        return None
    code, message = _code_and_message(error)
    if code in ("InvalidIdentityToken", "ExpiredTokenException", "IDPRejectedClaim"):
        remedy = "check the token in AWS_WEB_IDENTITY_TOKEN_FILE, and its OIDC provider in IAM"
    elif not error.operation_name.startswith("AssumeRole"):
        remedy = "run `aws sso login`, and check the profile's account and role"
    elif code == "AccessDenied":
        remedy = (
            "check the role's ARN (AWS_ROLE_ARN or the profile's role_arn), and allow this "
            f"identity sts:{error.operation_name} in the role's trust policy"
        )
    else:
        remedy = "check the role's settings, and the credentials that are to assume it"
    return S3RoleDenied(
        f"AWS gave no credentials for the role ({error.operation_name}: {code}: {message})", remedy
    )


def refusal(
    error: boto.ClientError, action: str, bucket: str, where: str, context: str, *, is_signed: bool
) -> Fault:
    """The fault for S3's own refusal to "list", "read" or "write" at `where`."""
    (code, message), what = _code_and_message(error), f"{where} ({context})"
    if code == "NoSuchBucket":
        return S3NoBucket(
            f"There is no bucket {bucket!r}, so nothing at {what}",
            "check its name and the endpoint; with --source s3 the bucket is "
            "PREDIBASE_MODEL_BUCKET, else the id's first part",
        )
    if code in ("PreconditionFailed", "NoSuchKey", "InvalidRange"):
        return changed(where)
    if code == "SignatureDoesNotMatch":
        return S3WrongSecret(
            f"The secret key does not match the access key, for {what}",
            "check AWS_SECRET_ACCESS_KEY, or the profile, for a typo or a stray newline",
        )
    if code in ("InvalidAccessKeyId", "ExpiredToken", "InvalidToken", "InvalidTokenId"):
        return S3UnknownKey(
            f"The access key is unknown or has expired ({code}), for {what}",
            "renew the credentials, and check that they belong to this endpoint",
        )
    if status_of(error) in (401, 403) and not is_signed:
        return S3NoCredentials(
            f"No AWS credentials were found, and the public may not {action} {what}",
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, or attach a role",
        )
    if code in ("AccessDenied", "403", "KMS.AccessDeniedException"):
        return S3AccessDenied(
            f'The credentials are valid but may not {action} {what}; S3 says "{message}"',
            _remedy_for_denial(action, f"{code} {message}"),
        )
    remedy = "check the endpoint, AWS_REGION, this machine's clock and the object's storage class"
    if code.startswith("KMS."):
        remedy = "check that the object's KMS key exists and is enabled"
    return S3Refused(
        f"S3 refused to {action} {what} with {code} ({message})", _REMEDIES.get(code, remedy)
    )


def _remedy_for_denial(action: str, message: str) -> str:
    """Within an organisation, AWS names the action and the policy. Elsewhere it names neither."""
    named = re.search(r"not authorized to perform:? (\w+:\w+)", message)
    permission = named[1] if named else _PERMISSIONS[action]
    if "explicit deny" in message:
        return f"lift the deny of {permission} in that policy, since no grant overrides it"
    if not named and re.search(r"\bKMS\b|customer master key", message):
        permission = "kms:GenerateDataKey" if action == "write" else "kms:Decrypt"
    if permission.startswith("kms:"):
        return f"grant them {permission} on the object's KMS key, in IAM and in the key's policy"
    if named:
        return f"grant them {permission} there"
    return (
        f"grant them {permission} there; a requester-pays bucket needs AWS_REQUEST_PAYER=requester"
    )


def changed(where: str) -> Fault:
    return FileChanged(
        f"{where} was replaced or deleted while it was being read",
        "start again once the upload has finished",
    )


def bad_settings(error: Exception | str) -> Fault:
    return S3BadSettings(
        f"The AWS settings cannot be used ({quoted(error)})",
        "check AWS_PROFILE, AWS_ENDPOINT_URL and the other AWS_ variables",
    )
