"""The manifests against a real API server and its controllers. There is no kubelet, so no pod runs here."""

import json
import subprocess
from contextlib import ExitStack, closing

import pytest
import trustme

from tests.support.assets import KUBERNETES
from tests.support.daemon import wait_until
from tests.support.namespaces import Namespace
from tests.support.pod import MANIFESTS, rendered

pytestmark = pytest.mark.kubernetes

STORE, SERVER = "http://127.0.0.1:2379", "https://127.0.0.1:6443"
CONTROLLERS = "daemonset-controller,serviceaccount-controller,garbage-collector-controller"


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    here, programs, authority = tmp_path_factory.mktemp("kubernetes"), KUBERNETES.require(), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(here / "ca.pem")
    issued.private_key_and_cert_chain_pem.write_to_path(own := here / "own.pem")
    (here / "tokens").write_text("token,admin,1,system:masters\n")
    access = {
        "clusters": [{"name": "a", "cluster": {"server": SERVER, "certificate-authority": "ca.pem"}}],
        "users": [{"name": "a", "user": {"token": "token"}}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a", "namespace": "vmpool"}}],
        "current-context": "a",
    }
    (here / "access").write_text(json.dumps(access))
    as_admin = f"--kubeconfig={here}/access"

    def start(program, *arguments):
        with namespace.entered(), (here / f"{program}.log").open("wb") as log:
            process = subprocess.Popen([programs / program, *arguments], stderr=log, env={}, cwd=here)
        running.callback(process.wait)
        running.callback(process.kill)

    def run(*arguments, given=None, check=True):
        argv = [programs / "kubectl", as_admin, f"--cache-dir={here}/cache", *arguments]
        with namespace.entered():
            done = subprocess.run(argv, input=json.dumps(given), capture_output=True, text=True, env={})
        assert not (check and done.returncode), done.stderr
        return done

    with closing(Namespace()) as namespace, ExitStack() as running:
        start("etcd", f"--listen-client-urls={STORE}", f"--advertise-client-urls={STORE}")
        start(
            "kube-apiserver",
            f"--etcd-servers={STORE}",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--allow-privileged",
            "--authorization-mode=RBAC",
            "--token-auth-file=tokens",
            "--service-account-issuer=test",
            *(f"--{name}-file={own}" for name in ("tls-cert", "tls-private-key")),
            *(f"--service-account-{name}-file={own}" for name in ("key", "signing-key")),
        )
        wait_until(lambda: run("get", "--raw=/readyz", check=False).stdout == "ok", 120)
        alone = ("--leader-elect=false", "--secure-port=0")
        start("kube-controller-manager", as_admin, f"--controllers={CONTROLLERS}", *alone)
        for name, labels in {
            "plain": {},
            **{kind: {"vmpool/runtime": kind} for kind in ("kvm", "gvisor")},
        }.items():
            taints = [{"key": key, "value": value, "effect": "NoSchedule"} for key, value in labels.items()]
            node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}}
            run("create", "-f", "-", given=node)
            # A new node is tainted as not ready, and here nothing else would lift that.
            run("patch", "node", name, "--patch", json.dumps({"spec": {"taints": taints}}))
        yield run


@pytest.mark.parametrize(
    ("variant", "node"), [("kvm", "kvm"), ("kvm-privileged", "kvm"), ("gvisor", "gvisor")]
)
def test_a_variant_is_accepted_and_its_pod_is_admitted_for_the_right_node(kubectl, variant, node):
    def pods():
        return json.loads(kubectl("get", "pods", "--output=json", *selector).stdout)["items"]

    kubectl("apply", "--kustomize", MANIFESTS / variant, "--validate=strict", "--warnings-as-errors")
    objects = rendered(variant)
    service, policy = objects["Service"]["spec"], objects["NetworkPolicy"]["spec"]
    selector = [f"--selector={name}={value}" for name, value in service["selector"].items()]
    (pod,) = wait_until(pods, 60)
    (container,), wanted = pod["spec"]["containers"], pod["spec"]["affinity"]["nodeAffinity"]
    (term,) = wanted["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert (term["matchFields"][0]["values"], container["image"]) == ([node], f"vmpool:{node}")
    assert container["securityContext"].get("privileged", False) == (variant == "kvm-privileged")
    assert [volume["name"] for volume in pod["spec"]["volumes"]] == ["state", "run", "config"]
    kubectl("get", "configmap", pod["spec"]["volumes"][2]["projected"]["sources"][0]["configMap"]["name"])
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert service["ports"][0]["targetPort"] in ports
    assert policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert {port["port"] for rule in policy["ingress"] for port in rule["ports"]} == set(ports.values())
    kubectl("delete", "daemonset", "vmpool", "--cascade=foreground")


def test_the_server_refuses_a_wrong_field_and_the_pod_in_a_stricter_namespace(kubectl):
    objects = rendered("gvisor")
    spec = objects["DaemonSet"]["spec"]["template"]["spec"]
    kubectl("create", "namespace", "strict")
    kubectl("label", "namespace", "strict", "pod-security.kubernetes.io/enforce=baseline")
    wait_until(lambda: not kubectl("get", "-n", "strict", "serviceaccount/default", check=False).returncode)
    for changes, words in (({}, "violates PodSecurity"), ({"nodeSelecter": {}}, "unknown field")):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": spec | changes}
        assert words in kubectl("create", "-n", "strict", "-f", "-", given=pod, check=False).stderr
