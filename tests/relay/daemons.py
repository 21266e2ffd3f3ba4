"""The real Alertmanager and rsyslog, each started for one test, on loopback."""

import json
import os
import shutil
import socket
import subprocess

from tests.support.processes import Process
from tests.support.servers import reserved_port


def program(*names):
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
    found = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
    assert found, f"{names[0]} is not installed"
    return found


class Daemon(Process):
    def wait_until_listening(self):
        def connects():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        self.wait_until(connects, "it listened")
        return self


class AlertmanagerDaemon(Daemon):
    def __init__(self, folder, webhook_url, port=None):
        self.port = port or reserved_port()
        self.url = f"http://127.0.0.1:{self.port}"
        config = {
            "route": {
                "receiver": "hook",
                "group_by": ["page"],
                "group_wait": "1s",
                "group_interval": "1s",
            },
            "receivers": [{"name": "hook", "webhook_configs": [{"url": webhook_url}]}],
        }
        folder.mkdir(exist_ok=True)
        (folder / "alertmanager.yml").write_text(json.dumps(config))
        super().__init__(
            f"--config.file={folder}/alertmanager.yml",
            f"--storage.path={folder}/data",
            f"--web.listen-address=127.0.0.1:{self.port}",
            "--cluster.listen-address=",  # or it gossips on every interface
            command=[program("prometheus-alertmanager", "alertmanager")],
        )


class RsyslogDaemon(Daemon):
    """With `certificates`, it speaks TLS and wants a certificate from the client too."""

    def __init__(self, folder, certificates=None, port=None):
        self.port = port or reserved_port()
        self._records = folder / "records.log"
        settings, driver = f'workDirectory="{folder}"', ""
        if certificates:
            settings += (
                f' defaultNetstreamDriverCAFile="{certificates.certificate}"'
                f' defaultNetstreamDriverCertFile="{certificates.certificate}"'
                f' defaultNetstreamDriverKeyFile="{certificates.key}"'
            )
            driver = (
                'streamDriver.name="gtls" streamDriver.mode="1"'
                ' streamDriver.authMode="x509/certvalid"'
            )
        (folder / "rsyslog.conf").write_text(f"""
            global({settings})
            module(load="imtcp" {driver})
            template(name="parsed" type="string"
                     string="%pri% %protocol-version% %app-name% %msgid% %msg%\\n")
            ruleset(name="in") {{ action(type="omfile" file="{self._records}" template="parsed") }}
            input(type="imtcp" address="127.0.0.1" port="{self.port}" ruleset="in")
        """)
        arguments = ["-n", "-f", folder / "rsyslog.conf", "-i", "NONE"]
        super().__init__(*arguments, command=[program("rsyslogd")])

    @property
    def records(self):
        """Priority, version, program, message id and message, as rsyslog parsed them."""
        written = self._records.read_bytes() if self._records.exists() else b""
        return [line.decode().split(" ", 4) for line in written.split(b"\n")[:-1]]


class Certificates:
    """One self-signed certificate for 127.0.0.1, which is also its own authority."""

    def __init__(self, folder):
        self.certificate, self.key = str(folder / "cert.pem"), str(folder / "key.pem")
        options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
        names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
        files = ["-out", self.certificate, "-keyout", self.key]
        command = [program("openssl"), *options.split(), *names, *files]
        subprocess.run(command, check=True, capture_output=True)
