"""Real certificates, from openssl."""

import subprocess


class Authority:
    def __init__(self, folder):
        self._folder = folder
        self.certificate, self._key = self._make("ca")

    def issue(self, name, host="IP:127.0.0.1"):
        """The files of a certificate and of its key."""
        signer = ["-CA", self.certificate, "-CAkey", self._key]
        extensions = ["-addext", f"subjectAltName={host}", "-addext", "basicConstraints=CA:FALSE"]
        return self._make(name, *signer, *extensions)

    def _make(self, name, *more):
        files = [str(self._folder / f"{name}.{kind}") for kind in ("pem", "key")]
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2"
        more = ["-subj", f"/CN={name}", "-out", files[0], "-keyout", files[1], *more]
        subprocess.run([*command.split(), *more], check=True, capture_output=True)
        return files
