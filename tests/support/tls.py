"""A private certificate authority, for servers on the loopback."""

import ssl

import trustme


class Authority:
    """A new CA. `bundle` is the PEM file for a client to trust."""

    def __init__(self, bundle):
        self._ca = trustme.CA()
        self._ca.cert_pem.write_to_path(bundle)
        self.bundle = str(bundle)

    def server(self, name="127.0.0.1"):
        """A server's context, with a certificate for this name."""
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._ca.issue_cert(name).configure_cert(context)
        return context
