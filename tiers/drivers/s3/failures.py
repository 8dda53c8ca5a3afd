"""Maps a failed request to an error class, a message without secrets, and a number of attempts."""

import re
from typing import NamedTuple

from tierctl.errors import Denied, Frozen, Full, Missing, TierError, Unreachable
from tierctl.tiers.util.urls import censored
from tierctl.tiers.watchdog import Hung

MISMATCH = frozenset({"BadDigest", "XAmzContentChecksumMismatch"})
"""The codes for bytes that do not match the checksum sent with them."""

_ATTEMPTS = 8
_ATTEMPTS_IF_REFUSED = 3
_ATTEMPTS_IF_TIMED_OUT = 2

_KINDS: dict[str, type[TierError]] = {
    "InvalidObjectState": Frozen,
    **dict.fromkeys(("NoSuchKey", "404"), Missing),
    **dict.fromkeys(("XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded", "507"), Full),
}
_TRANSIENT = MISMATCH | {
    "RequestTimeout",
    "IncompleteBody",
    "OperationAborted",
    "ConditionalRequestConflict",
    "ThrottlingException",
    "KMS.ThrottlingException",
}
"""The codes of failures that are worth a retry."""
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"}
_REJECTED = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId"}
_ADVICE = {
    "NoSuchBucket": 'there is no bucket "{bucket}"; create it, or correct path and endpoint_url',
    "InvalidStorageClass": "the store has no such storage class; correct storage_class",
    "PermanentRedirect": 'bucket "{bucket}" is in another region; set region',
    "AuthorizationHeaderMalformed": 'bucket "{bucket}" may be in another region; set region',
    "RequestTimeTooSkewed": "this machine's clock is too far from the store's; set it",
    "InvalidObjectState": "the file is frozen, and must be thawed before it can be read",
}
_ACTIONS = {
    "list_objects_v2": "s3:ListBucket",
    **dict.fromkeys(("get_object", "head_object"), "s3:GetObject"),
    **dict.fromkeys(("put_object", "upload_part"), "s3:PutObject"),
    **dict.fromkeys(("create_multipart_upload", "complete_multipart_upload"), "s3:PutObject"),
    "delete_object": "s3:DeleteObject",
    "abort_multipart_upload": "s3:AbortMultipartUpload",
    "list_multipart_uploads": "s3:ListBucketMultipartUploads",
    "restore_object": "s3:RestoreObject",
}
"""The IAM permission that each request needs, for the message about a denied one."""
_SECRETS = re.compile(
    r"(?<=://)[^/\s]*(?=@)|(?<=\?)[^\s\"']*=[^\s\"']*|\b(?:AKIA|ASIA)[0-9A-Z]{16}\b|(?<=Credential=).*"
)


class Failure(NamedTuple):
    """A failed request. `attempts` is the total number of tries that it gets. `text` may contain secrets."""

    kind: type[TierError]
    text: str
    attempts: int = 1
    code: str = ""
    status: int = 0
    is_about_credentials: bool = False

    def at(self, where: str) -> TierError:
        """The error to raise or log for the location `where`, without secrets."""
        text = without_secrets(self.text)
        return self.kind(f"no answer from {where}; {text}" if self.kind is Hung else f"{where}: {text}")


def explain(error: Exception, operation: str, bucket: str) -> Failure:
    """Classify any exception that a request raised."""
    from botocore import exceptions
    from urllib3.exceptions import TimeoutError as SocketTimeout

    if isinstance(error, exceptions.ClientError):
        details = error.response.get("Error", {})
        code = str(details.get("Code", ""))
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        refusal = _explain_reply(code, status, details.get("Message") or "", operation, bucket)
        return refusal._replace(text=f"{refusal.text} ({code or status})", code=code, status=status)
    if isinstance(error, exceptions.NoCredentialsError):
        advice = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the tier's profile"
        return Failure(Denied, f"no AWS credentials were found; {advice}", is_about_credentials=True)
    if isinstance(error, exceptions.ProfileNotFound | exceptions.PartialCredentialsError):
        return Failure(Denied, str(error), is_about_credentials=True)
    not_fetched = exceptions.CredentialRetrievalError | exceptions.SSOError | exceptions.TokenRetrievalError
    if isinstance(error, not_fetched):  # Its text may be the output of a credential_process.
        text = f"the AWS credentials cannot be fetched ({type(error).__name__}); log in again"
        return Failure(Denied, text, 2, is_about_credentials=True)
    if isinstance(error, RuntimeError) and "expired" in str(error):  # botocore has no class for it.
        return Failure(Denied, "the AWS credentials have expired; renew them", 2, is_about_credentials=True)
    if "Invalid header value" in str(error):  # The error's text quotes the secret.
        advice = "check that the AWS variables or files have no line ending within a value"
        return Failure(Denied, f"the AWS credentials cannot be sent; {advice}", is_about_credentials=True)
    timeouts = exceptions.ReadTimeoutError | exceptions.ConnectTimeoutError | SocketTimeout | TimeoutError
    is_closed = isinstance(error, exceptions.ConnectionClosedError)  # E.g. the store stops reading a body.
    if isinstance(error, timeouts) or (is_closed and "timed out" in str(error.__context__)):
        advice = "check the store and the network, or raise the tier's timeout"
        return Failure(Hung, advice, _ATTEMPTS_IF_TIMED_OUT)
    text = str(error) or type(error).__name__
    if isinstance(error, exceptions.EndpointConnectionError):
        return Failure(Unreachable, text, _ATTEMPTS_IF_REFUSED)
    permanent = exceptions.ParamValidationError | exceptions.ConfigParseError | ValueError
    return Failure(Unreachable, text, 1 if isinstance(error, permanent) else _ATTEMPTS)


def without_secrets(text: str) -> str:
    """Replace credentials, signatures and secret environment variables in `text` with ***."""
    return _SECRETS.sub("***", censored(text, ()))


def _explain_reply(code: str, status: int, message: str, operation: str, bucket: str) -> Failure:
    """Classify the store's error reply. Its message about credentials is dropped, since it may quote them."""
    if code in _EXPIRED:
        return Failure(Denied, "the AWS credentials have expired; renew them", 2, is_about_credentials=True)
    if code in _REJECTED:
        text = "the store does not accept the AWS credentials; correct them, or the tier's profile"
        return Failure(Denied, text, 2, is_about_credentials=True)
    if code in _ADVICE or code in _KINDS:
        text = _ADVICE[code].format(bucket=bucket) if code in _ADVICE else message or "the store refuses"
        return Failure(_KINDS.get(code, Unreachable), text)
    if code not in _TRANSIENT and (code.startswith("KMS.") or re.search(r"\bkms\b", message, re.IGNORECASE)):
        advice = "check kms_key_id, and allow kms:GenerateDataKey and kms:Decrypt on that key"
        return Failure(Denied, f'the KMS key for bucket "{bucket}" cannot be used: {message}; {advice}')
    if status in (401, 403) or code == "AccessDenied":
        action = _ACTIONS.get(operation, operation)
        text = f'these credentials may not do {action} on bucket "{bucket}"; allow it'
        if action == "s3:GetObject":
            text += ", and s3:ListBucket, without which an absent file is refused too"
        return Failure(Denied, text)
    is_transient = code in _TRANSIENT or status in (200, 408, 429) or (status >= 500 and status != 501)
    return Failure(Unreachable, message or "the store refuses", _ATTEMPTS if is_transient else 1)
