"""What connections to the Hub and S3 share: the proxy, the CAs, and checks of HTTP text."""

import os
import ssl
from functools import lru_cache
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import certifi

from tgi_py.errors import Fault

# Read by `requests`, and so by the huggingface_hub that TGI and LoRAX ship with.
_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def proxy_for(url: str) -> str | None:
    """The proxy for a URL. aiohttp's `trust_env` is avoided: it also sends ~/.netrc's logins."""
    address, proxies = urlsplit(url), getproxies()
    proxy = proxies.get(address.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(address.netloc):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"  # `host:port`, as curl reads it
    return proxy if proxy.startswith(("http://", "https://")) else None


def extra_bundle() -> str | None:
    """The CA bundle that the environment names beside OpenSSL's own, if any."""
    bundle = next(filter(None, map(os.environ.get, _BUNDLE_VARIABLES)), None)
    return None if bundle == os.environ.get("SSL_CERT_FILE") else bundle


def tls_context(only: str | None = None) -> ssl.SSLContext:
    """A context that checks certificates and host names. The first call blocks.

    It trusts the bundle `only`, or else the system's authorities, certifi's and `extra_bundle`.
    """
    if only:
        return _context((only,), None)
    openssl = (os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
    return _context(tuple(filter(None, (certifi.where(), extra_bundle()))), openssl)


@lru_cache(maxsize=4)
def _context(bundles: tuple[str, ...], openssl: tuple[str | None, ...] | None) -> ssl.SSLContext:
    """`openssl` holds the variables that OpenSSL reads, as a cache key; None leaves its CAs out."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if openssl:
        context.set_default_verify_paths()
    for bundle in map(os.path.expanduser, bundles):
        try:
            if os.path.isdir(bundle):
                context.load_verify_locations(capath=bundle)
            else:
                context.load_verify_locations(cafile=bundle)
        except OSError as error:
            raise Fault(
                "bad-ca-bundle",
                f"The CA bundle {bundle} cannot be used ({error.strerror})",
                "point REQUESTS_CA_BUNDLE, CURL_CA_BUNDLE or AWS_CA_BUNDLE at a PEM file",
            ) from None
    return context


def certificate_problem(error: BaseException | None) -> str | None:
    """OpenSSL's reason, if a refused certificate is among the causes of this error."""
    for _ in range(16):  # causes can form a cycle
        if error is None:
            break
        if isinstance(error, ssl.SSLError) and (reason := getattr(error, "verify_message", None)):
            return str(reason).rstrip(".")
        error = error.__cause__ or error.__context__
    return None


def certificate_remedy(problem: str, variable: str) -> str:
    """What to do about a refused certificate. `variable` is the one that names a CA bundle."""
    if "mismatch" in problem:
        return "use a name that the certificate is made out to, and check DNS and HTTPS_PROXY"
    if "expired" in problem or "not yet valid" in problem:
        return "check this machine's clock, or have the certificate renewed"
    return f"if the server or your proxy uses a private CA, set {variable} to its PEM file"


def is_valid_header_value(credential: str) -> bool:
    """Whether a credential can go in an HTTP header.

    Clients refuse one that cannot with an error that looks like a network failure.
    """
    return credential.isascii() and credential.isprintable()


def quoted(text: object, limit: int = 500) -> str:
    """A server's own words, cut to one printable line for a message."""
    line = " ".join(str(text).split())[:limit]
    return "".join(char if char.isprintable() else "?" for char in line).rstrip(".")
