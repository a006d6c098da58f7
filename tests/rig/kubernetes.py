"""A real kube-apiserver with no nodes, and a pod's containers as plain processes."""

import json
import ssl
from contextlib import asynccontextmanager
from pathlib import Path

from .certificates import Authority
from .ports import free_port
from .processes import Process, finish
from .programs import conda
from .waiting import eventually, status_of

TOOLS = "kube-apiserver", "kubectl", "helm"


class Kubernetes:
    def __init__(self, folder):
        tools = ":".join(str(Path(conda(each)).parent) for each in TOOLS)
        self._env = {"HOME": str(folder), "KUBECONFIG": str(folder / "config"), "PATH": f"{tools}:/usr/bin:/bin"}

    async def shell(self, command, status=0):
        return await finish(Process("sh", "-ec", command, env=self._env), status)

    async def create(self, document, *flags, status=0):
        process = Process(conda("kubectl"), "create", "--validate=strict", "-f-", *flags, env=self._env)
        process.tell(json.dumps(document))
        process.popen.stdin.close()
        return await finish(process, status)

    async def enforce(self, level):
        await self.shell(f"kubectl label --overwrite namespace default pod-security.kubernetes.io/enforce={level}")

    async def try_pod(self, spec, status=0):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
        return await self.create(pod, "--dry-run=server", status=status)


@asynccontextmanager
async def kubernetes(endpoints, folder):
    authority, port = Authority(folder), free_port()
    cert, key = authority.issue("apiserver")
    (folder / "tokens").write_text("secret,admin,1,system:masters\n")
    config = {
        "clusters": [
            {"name": "it", "cluster": {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.pem"}}
        ],
        "users": [{"name": "it", "user": {"token": "secret"}}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "current-context": "it",
    }
    (folder / "config").touch(0o600)
    (folder / "config").write_text(json.dumps(config))
    flags = f"""
        --etcd-servers=http://{endpoints} --bind-address=127.0.0.1 --secure-port={port}
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24
        --tls-cert-file={cert} --tls-private-key-file={key} --token-auth-file={folder / "tokens"}
        --service-account-issuer=test --service-account-key-file={key} --service-account-signing-key-file={key}
    """
    with Process(conda("kube-apiserver"), *flags.split()):
        trust, admin = ssl.create_default_context(cafile=authority.cert), {"Authorization": "Bearer secret"}

        async def is_ready():
            return await status_of(f"https://127.0.0.1:{port}/readyz", ssl=trust, headers=admin) == 200

        await eventually(is_ready, 100)
        cluster = Kubernetes(folder)
        await cluster.shell("kubectl create serviceaccount default")  # No controller is there to make it.
        yield cluster


def as_process(pod, container, entrypoint, secrets, root):
    """Mounts the pod's Secrets under `root`, and runs the container's command with its paths moved there."""
    volumes = {each["name"]: each for each in pod.get("volumes", ())}
    mounts = {each["mountPath"]: volumes[each["name"]] for each in container.get("volumeMounts", ())}
    for path, volume in mounts.items():
        Path(f"{root}{path}").mkdir(parents=True, exist_ok=True)
        files = secrets[volume["secret"]["secretName"]] if "secret" in volume else {}
        for source in volume.get("projected", {}).get("sources", ()):
            files |= {
                each["path"]: secrets[source["secret"]["name"]][each["key"]] for each in source["secret"]["items"]
            }
        for name, text in files.items():
            Path(f"{root}{path}/{name}").write_text(text)

    def moved(text):
        for path in mounts:
            text = text.replace(path, f"{root}{path}")
        return text

    command = *container.get("command", entrypoint), *container.get("args", ())
    return Process(*map(moved, command), env={each["name"]: moved(each["value"]) for each in container["env"]})


async def passes(container, probe):
    """As a kubelet asks: with no token, and with no check of a certificate."""
    asked = container[probe]["httpGet"]
    port = {each["name"]: each["containerPort"] for each in container.get("ports", ())}.get(
        asked["port"], asked["port"]
    )
    return await status_of(f"{asked.get('scheme', 'http').lower()}://127.0.0.1:{port}{asked['path']}", ssl=False) == 200
