"""etcd with passwords, and exactly the roles that the docs give."""

import re
import shlex
from contextlib import contextmanager

from cryptography import x509
from cryptography.hazmat.primitives import serialization

from rollbook.discovery import Credentials, connect
from rollbook.discovery.etcd.ops import Span

from .certificates import Authority
from .cluster import Cluster
from .programs import ROOT

PASSWORD = "correct horse"


@contextmanager
def with_passwords(version, *flags, **more_roles):
    with Cluster(version, flags=["--bcrypt-cost=4", *flags]) as cluster:
        require_passwords(cluster, **more_roles)
        yield cluster


def require_passwords(cluster, **more_roles):
    """Each role gets a user of its name. A further role is given as the prefixes that it may read and write."""
    for line in re.findall(r"^etcdctl (role .*)$", (ROOT / "docs/security.md").read_text(), re.MULTILINE):
        cluster.ctl(*shlex.split(line))
    for role, prefixes in {"root": (), **more_roles}.items():
        cluster.ctl("role", "add", role)
        for prefix in prefixes:
            cluster.ctl("role", "grant-permission", role, "--prefix", "readwrite", prefix)
    for user in ("root", "worker", "frontend", "operator", *more_roles):
        cluster.ctl("user", "add", f"{user}:{PASSWORD}")
        cluster.ctl("user", "grant-role", user, user)
    cluster.ctl("auth", "enable")


def jwt_flag(folder, ttl):
    cert, key = Authority(folder).issue("jwt")
    public = x509.load_pem_x509_certificate(cert.read_bytes()).public_key()
    cert.write_bytes(public.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo))
    return f"--auth-token=jwt,pub-key={cert},priv-key={key},sign-method=ES256,ttl={ttl}"


def as_user(cluster, user, address=None, **options):
    return connect(address or cluster.endpoints, credentials=Credentials(username=user, password=PASSWORD), **options)


async def readable(etcd):
    """All the records that a frontend's role covers."""
    reply = await etcd.attempt(lambda link: link.range(Span(b"v1/instances/", b"v1/mdc0")), timeout=30)
    return {kv.key: kv.value for kv in reply.kvs}


def login(user):
    """For a program's environment."""
    return {"ETCD_AUTH_USERNAME": user, "ETCD_AUTH_PASSWORD": PASSWORD}
