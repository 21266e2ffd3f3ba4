"""The OIDC settings of docs/settings.md, with a stand-in for the identity provider."""

import json
import re
import time
from base64 import b64encode, urlsafe_b64encode
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest

from tests.support.processes import run_rollwatch
from tests.support.servers import KafkaServer

ROOT = Path(__file__).parents[2]


class Provider(BaseHTTPRequestHandler):
    """It gives an unsigned token, which Kafka's own validator for trials takes."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        is_known = (
            self.headers["Authorization"] == f"Basic {b64encode(b'rollwatch:right').decode()}"
        )
        parts = ({"alg": "none"}, {"sub": "rollwatch", "exp": int(time.time()) + 900})
        token = b".".join(
            urlsafe_b64encode(json.dumps(each).encode()).rstrip(b"=") for each in parts
        )
        self.send_response(200 if is_known else 401)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"access_token": f"{token.decode()}."}).encode())


@pytest.mark.chaos
def test_the_documented_options_log_in(tmp_path):
    login = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required"
    own_token = 'unsecuredLoginStringClaim_sub="broker"'
    properties = {
        "listener.name.oidc.sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.oidc.oauthbearer.sasl.jaas.config": f"{login} {own_token};",
    }
    section = (ROOT / "docs/settings.md").read_text().partition("### OIDC")[2]
    options = re.search(r"```toml\n(.*?)```", section, re.DOTALL)[1]
    with (
        HTTPServer(("127.0.0.1", 0), Provider) as provider,
        KafkaServer(properties, {"OIDC": "SASL_PLAINTEXT"}) as kafka,
    ):
        Thread(target=provider.serve_forever, daemon=True).start()
        options = options.replace("SASL_SSL", "SASL_PLAINTEXT")
        options = options.replace(
            "https://login.example.com", f"http://127.0.0.1:{provider.server_port}"
        )
        assert "example.com" not in options
        (config := tmp_path / "rollwatch.toml").write_text(options)
        env = {
            "ROLLWATCH_KAFKA": kafka.addresses["OIDC"],
            "ROLLWATCH_CONFIG": str(config),
            "no_proxy": "*",
        }
        for secret, code in (("right", 0), ("wrong", 2)):
            (tmp_path / "oidc-secret").write_text(secret)
            sent = run_rollwatch("send", ROOT / "tests/cases/pruned-file.jsonl", env=env)
            assert sent.returncode == code, sent.stderr
        provider.shutdown()
