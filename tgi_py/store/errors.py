"""The storage faults that callers tell apart. All others are plain `Fault`s."""

from tgi_py.errors import TypedFault


class FolderNotFound(TypedFault):
    """A local path is missing, empty or a file."""

    code = "folder-not-found"


class RevisionNotFound(TypedFault):
    """The repository has no such branch, tag or commit."""

    code = "revision-not-found"


class FileMissing(TypedFault):
    """The repository lacks a file that is needed."""

    code = "file-missing"


class LinksLost(TypedFault):
    """A copy of a Hugging Face cache has its blobs, but not the symlinks that name them."""

    code = "links-lost"


class NoWeights(TypedFault):
    """The repository holds no weights in a format that can be loaded."""

    code = "no-weights"


class Unreadable(TypedFault):
    """The operating system refuses to read a local file or folder."""

    code = "unreadable"


class ReadFailed(TypedFault):
    """Several attempts in a row to read a file made no progress."""

    code = "read-failed"


class HashMismatch(TypedFault):
    """A file's content is not what its hash or checksums say."""

    code = "hash-mismatch"


class Offline(TypedFault):
    """HF_HUB_OFFLINE is set, so the Hub was not asked."""

    code = "offline"


class HubFault(TypedFault):
    """The Hub could not be reached, or would not show the repository."""


class HubUnreachable(HubFault):
    """The Hub did not answer, or answered with a temporary error."""

    code = "hub-unreachable"


class HubRateLimited(HubUnreachable):
    """The Hub's rate limit lasts longer than is worth waiting for."""

    code = "hub-rate-limited"


class HubUntrusted(HubUnreachable):
    """The certificate of the Hub or its CDN is not trusted, or is for another host."""

    code = "hub-certificate"


class HubRefused(HubFault):
    """The Hub refused for a reason that it states, such as a spent download allowance."""

    code = "hub-refused"


class RepoNotFound(HubFault):
    """The repository does not exist, or is private to other tokens."""

    code = "repo-not-found"


class RepoGated(HubFault):
    """The token's account has not accepted the repository's terms."""

    code = "repo-gated"


class BadToken(HubFault):
    """The Hub token is malformed, or the Hub rejects it."""

    code = "bad-token"


class S3Fault(TypedFault):
    """Any failure to use S3. Its text may describe the bucket, so API callers never see it."""


class S3Unreachable(S3Fault):
    """The endpoint did not answer, or answered with a temporary error."""

    code = "s3-unreachable"


class S3CredentialsUnreachable(S3Unreachable):
    """STS or the container's credential endpoint did not answer."""

    code = "s3-credentials-unreachable"


class S3Untrusted(S3Unreachable):
    """The certificate of S3 or STS is not trusted, or is for another host."""

    code = "s3-certificate"


class S3RoleDenied(S3Fault):
    """STS or IAM Identity Center would not give credentials for the role."""

    code = "s3-role-denied"


class S3BadSettings(S3Fault):
    """No client can be made from the AWS variables and config files."""

    code = "s3-bad-settings"


class S3NoBucket(S3Fault):
    """The bucket does not exist at this endpoint."""

    code = "s3-no-bucket"


class S3WrongPrefix(S3Fault):
    """The bucket has no folder at this prefix."""

    code = "s3-wrong-prefix"


class S3WrongSecret(S3Fault):
    """The secret key does not match the access key."""

    code = "s3-wrong-secret"


class S3UnknownKey(S3Fault):
    """The access key is unknown to the endpoint, or has expired."""

    code = "s3-unknown-key"


class S3NoCredentials(S3Fault):
    """No credentials were found, and the bucket does not allow the action anonymously."""

    code = "s3-no-credentials"


class S3AccessDenied(S3Fault):
    """The credentials are valid, but lack the permission."""

    code = "s3-access-denied"


class S3Refused(S3Fault):
    """S3 refused a request for a reason that has no class of its own."""

    code = "s3-refused"
