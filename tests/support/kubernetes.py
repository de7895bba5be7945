"""A real Kubernetes API server with its etcd, both on loopback. It has no node, so no pod runs."""

import contextlib
import json
import os
import secrets
import socket
import subprocess

import psutil
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from support.served import eventually

LOOPBACK = "127.0.0.1"
PROGRAMS = ("etcd", "kube-apiserver", "kubectl")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class ApiServer(contextlib.ExitStack):
    """A context manager. Everything that it and `kubectl` write is in `folder`."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._processes = []

    def __enter__(self):
        with contextlib.ExitStack() as unless_ready:
            unless_ready.callback(self.close)
            client_port, peer_port, api_port = free_ports(3)
            token = secrets.token_hex(16)
            self._start_etcd(client_port, peer_port)
            self._start_api_server(api_port, client_port, token)
            self._write_kubeconfig(api_port, token)
            eventually(self._is_ready, 180)
            unless_ready.pop_all()
        return self

    def kubectl(self, *arguments, sending=None, check=True):
        """Runs `kubectl` against this server and no other. `sending` is its input, as JSON."""
        own = [f"--kubeconfig={self._folder}/kubeconfig", f"--cache-dir={self._folder}/cache"]
        done = subprocess.run(
            ["kubectl", *own, *map(str, arguments)],
            input=json.dumps(sending),
            capture_output=True,
            text=True,
            timeout=120,
            env=self._environment(),
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def addresses_in_use(self):
        """Every IP address that the two servers listen on or are connected to."""
        sockets = [s for p in self._processes for s in psutil.Process(p.pid).net_connections()]
        return {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}

    def _start_etcd(self, client_port, peer_port):
        clients, peers = (f"http://{LOOPBACK}:{port}" for port in (client_port, peer_port))
        self._start(
            "etcd",
            f"--data-dir={self._folder}/etcd",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )

    def _start_api_server(self, port, etcd_port, token):
        tokens, key = self._folder / "tokens.csv", self._folder / "accounts.pem"
        tokens.write_text(f"{token},admin,admin,system:masters\n")
        key.write_bytes(
            ec.generate_private_key(ec.SECP256R1()).private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.TraditionalOpenSSL,
                serialization.NoEncryption(),
            )
        )
        self._start(
            "kube-apiserver",
            f"--etcd-servers=http://{LOOPBACK}:{etcd_port}",
            f"--bind-address={LOOPBACK}",
            f"--advertise-address={LOOPBACK}",
            f"--secure-port={port}",
            "--endpoint-reconciler-type=none",  # It refuses to publish a loopback address.
            f"--cert-dir={self._folder}/certificates",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            f"--service-account-issuer=https://{LOOPBACK}:{port}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.96.0.0/24",  # only numbers for Services; nothing is sent
        )

    def _write_kubeconfig(self, port, token):
        cluster = {
            "server": f"https://{LOOPBACK}:{port}",
            "certificate-authority": f"{self._folder}/certificates/apiserver.crt",
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self._folder / "kubeconfig").write_text(json.dumps(config))

    def _environment(self):
        """Leaves out the user's proxies, and settings that name another cluster or etcd."""
        return {"PATH": os.environ["PATH"], "HOME": str(self._folder)}

    def _start(self, program, *flags):
        log = self.enter_context((self._folder / f"{program}.log").open("w"))
        process = subprocess.Popen(
            [program, *flags], stdout=log, stderr=log, env=self._environment()
        )
        self._processes.append(process)
        self.callback(process.wait)
        self.callback(process.kill)

    def _is_ready(self):
        for process in self._processes:
            log = self._folder / f"{process.args[0]}.log"
            assert process.poll() is None, log.read_text()[-2000:]
        return self.kubectl("get", "--raw=/readyz", check=False).returncode == 0
