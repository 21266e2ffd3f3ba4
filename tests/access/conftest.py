"""A Kafka and a Redis that demand TLS and a login, and allow only what the docs list."""

import re
import subprocess
from pathlib import Path

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ResourcePatternType,
    ResourceType,
)

from monitor.local.kafka_jars import kafka_jars
from tests.access.accounts import KAFKA_PASSWORD, KEY_PASSWORD, REDIS_PASSWORD
from tests.support.servers import KafkaServer, RedisServer, reserved_port
from tests.support.waiting import PATIENCE, wait_for

GRANTS = {
    ResourceType.TOPIC: ["READ", "WRITE", "DESCRIBE_CONFIGS", "CREATE"],
    ResourceType.GROUP: ["READ"],
    ResourceType.TRANSACTIONAL_ID: ["WRITE"],
}


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """Self-signed: `server` for 127.0.0.1, and `client`, whose key has a password."""
    folder = tmp_path_factory.mktemp("tls")
    for name, protection in (("server", "-nodes"), ("client", f"-passout pass:{KEY_PASSWORD}")):
        command = (
            f"openssl req -x509 -newkey rsa:2048 {protection} -days 2 -subj /CN={name} "
            f"-addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    both = (folder / "server.key").read_text() + (folder / "server.pem").read_text()
    (folder / "keystore.pem").write_text(both)
    return folder


@pytest.fixture(scope="module")
def kafka(certificates):
    login = "org.apache.kafka.common.security.{}LoginModule required {};"
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": certificates / "keystore.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": certificates / "client.pem",
        "listener.name.mutual.ssl.client.auth": "required",
        "listener.name.login.sasl.enabled.mechanisms": "SCRAM-SHA-512,PLAIN",
        "listener.name.login.scram-sha-512.sasl.jaas.config": login.format("scram.Scram", ""),
        "listener.name.login.plain.sasl.jaas.config": login.format(
            "plain.Plain", f'user_agent="{KAFKA_PASSWORD}"'
        ),
        "listener.name.iam.sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.iam.oauthbearer.sasl.jaas.config": login.format(
            "oauthbearer.OAuthBearer", 'unsecuredLoginStringClaim_sub="broker"'
        ),
        "listener.name.iam.oauthbearer.sasl.server.callback.handler.class": "LikeMsk",
        "create.topic.policy.class.name": "LikeMsk",
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:CN=client",
    }
    scram = ["--add-scram", f"SCRAM-SHA-512=[name=rollwatch,password={KAFKA_PASSWORD}]"]
    listeners = {"LOGIN": "SASL_SSL", "MUTUAL": "SSL", "IAM": "SASL_SSL"}
    server = KafkaServer(properties, listeners, scram)
    javac = ["javac", "-proc:none", "-cp", f"{kafka_jars()}/*", "-d", server.folder / "classes"]
    subprocess.run([*javac, Path(__file__).with_name("LikeMsk.java")], check=True)
    with server:
        grant(server)
        yield server


def grant(server):
    def allow(user, kind, prefix, operation):
        scope = (kind, prefix, ResourcePatternType.PREFIXED, f"User:{user}", "*")
        return AclBinding(*scope, AclOperation[operation], AclPermissionType.ALLOW)

    acls = [allow("rollwatch", kind, "rollwatch", op) for kind in GRANTS for op in GRANTS[kind]]
    acls.append(allow("agent", ResourceType.TOPIC, "rollwatch-events", "WRITE"))
    admin = AdminClient({"bootstrap.servers": server.bootstrap})
    for future in admin.create_acls(acls).values():
        future.result(PATIENCE)
    anything = (ResourceType.ANY, None, ResourcePatternType.ANY, None, None)
    every_acl = AclBindingFilter(*anything, AclOperation.ANY, AclPermissionType.ANY)
    wait_for(lambda: len(admin.describe_acls(every_acl).result()) == len(acls), "the ACLs")


@pytest.fixture(scope="module")
def redis_address(certificates):
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text("utf-8")
    user = re.search(r"ACL SETUSER (.*)", page)[1].replace("PASSWORD", REDIS_PASSWORD)
    port = reserved_port()
    with RedisServer(
        *("--port", "0", "--tls-port", str(port), "--tls-auth-clients", "no"),
        *("--tls-cert-file", str(certificates / "server.pem")),
        *("--tls-key-file", str(certificates / "server.key")),
        *("--user", "default", "off", "--user", *user.split()),
    ):
        yield f"127.0.0.1:{port}"
