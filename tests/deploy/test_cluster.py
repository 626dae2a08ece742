"""The chart on a real API server, with the real controllers and scheduler, and made-up nodes."""

from collections import Counter
from datetime import UTC, datetime

import pytest
import yaml

from tests.support.cluster import is_stopping, needs_cluster, node_of
from tests.support.helm import CHART, DEEPSEEK, MODEL, Refusal, render, run
from tests.support.manual import ROOT, example
from tests.support.server import wait_until

pytestmark = [pytest.mark.deploy, needs_cluster]

TWO_BY_TWO = {"model": MODEL, "shards": 2, "replicas": 2}


@pytest.fixture
def ready(space):
    """Two shards of two replicas, on a node with GPUs to spare."""
    space.add_node("gpus", 8)
    space.install(**TWO_BY_TWO)
    pods = space.pods(4, node_of)
    for name in pods:
        space.report(name)
    wait_until(lambda: space.all("statefulsets")[0]["status"].get("availableReplicas") == 4)
    return pods


def define(space, kind):
    """One of the Prometheus Operator's kinds, which then takes any content."""
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version, plural = {"name": "v1", "served": True, "storage": True}, f"{kind.lower()}s"
    spec = {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [version | {"schema": {"openAPIV3Schema": anything}}],
    }
    name = f"{plural}.monitoring.coreos.com"
    space.create("CustomResourceDefinition", name, apiVersion="apiextensions.k8s.io/v1", spec=spec)
    wait_until(lambda: name in space.kubectl("api-resources", "--output=name"))


def lacks_a_gpu(pod):
    return "Insufficient nvidia.com/gpu" in str(pod["status"].get("conditions"))


def test_the_pages_commands_put_deepseek_on_one_node_of_b200s(space, tmp_path):
    space.add_node("other-gpus", 8, product="NVIDIA-H100-80GB-HBM3")
    node = space.add_node("b200s", 8)
    (tmp_path / "deploy").symlink_to(CHART.parents[1])
    commands = example("docs/deployment.md", "helm install")
    *installing, waiting = commands.replace("inference", space.name).splitlines()
    script = "\n".join([f"cd {tmp_path}", *installing])
    notes = run("sh", "-ec", script, kubeconfig=space.kubeconfig)
    assert f"deepseek.{space.name}.svc:50051" in notes

    pods = space.pods(8, node_of)
    assert set(map(node_of, pods.values())) == {node}
    for name in pods:
        space.report(name)
    assert "complete" in run("sh", "-ec", waiting, kubeconfig=space.kubeconfig)


def test_the_pages_first_commands_name_the_charts_image_and_make_the_namespace(space):
    docker, namespace = example("docs/deployment.md", "docker push").splitlines()
    image = render()["StatefulSet"]["spec"]["template"]["spec"]["containers"][0]["image"]
    assert docker == f"docker build --tag {image} . && docker push {image}"
    assert "inference created" in run("sh", "-ec", namespace, kubeconfig=space.kubeconfig)


def test_the_pages_commands_install_the_alerts_and_the_dashboard(space):
    define(space, "PrometheusRule")
    commands = example("docs/observability.md", "kubectl apply").replace(
        "kubectl", f"kubectl -n {space.name}"
    )
    run("sh", "-ec", f"cd {ROOT}\n{commands}", kubeconfig=space.kubeconfig)
    (rule,) = space.all("prometheusrules", "--selector=release=monitoring")
    assert rule["spec"] == yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())
    (dashboard,) = space.all("configmaps", "--selector=grafana_dashboard=1")
    assert dashboard["data"] == {
        "fp4serve.json": (ROOT / "deploy/grafana/fp4serve.json").read_text()
    }


def test_pods_wait_for_gpus(space):
    space.add_node("none", 0)
    first, second = space.add_node("first", 2), space.add_node("second", 3)
    space.install(*DEEPSEEK)
    space.pods(3, lacks_a_gpu)
    assert Counter(map(node_of, space.pods(8).values())) == {first: 2, second: 3, None: 3}
    third = space.add_node("third", 8)
    assert Counter(map(node_of, space.pods(8, node_of).values())) == {first: 2, second: 3, third: 3}


def test_two_releases_keep_to_different_nodes(space):
    space.add_node("first", 8)
    values = {"model": MODEL, "shards": 2} | yaml.safe_load(
        example("docs/deployment.md", "podAntiAffinity")
    )
    for release in ("moe-a", "moe-b"):
        space.install(release=release, **values)
    space.pods(2, lambda pod: "anti-affinity" in str(pod["status"].get("conditions")))
    space.add_node("second", 8)
    nodes = [node_of(pod) for pod in space.pods(4, node_of).values()]
    assert nodes[0] == nodes[1] != nodes[2] == nodes[3]


def test_the_service_leads_to_its_own_ready_pods(space, ready):
    space.install(release="other", model=MODEL)
    space.pods(5, node_of)
    space.report("other-0")
    space.report("moe-2", ready=False)

    def slices():
        return space.all("endpointslices", "--selector=kubernetes.io/service-name=moe")

    def readiness():
        endpoints = [endpoint for each in slices() for endpoint in each["endpoints"]]
        return {each["targetRef"]["name"]: each["conditions"]["ready"] for each in endpoints}

    # One that is not ready is left out of DNS but still listed, so Prometheus scrapes it.
    wait_until(lambda: readiness() == {name: name != "moe-2" for name in ready})
    ports = {port["name"]: port["port"] for port in slices()[0]["ports"]}
    assert ports == {"grpc": 50051, "metrics": 8451}
    assert {service["spec"]["clusterIP"] for service in space.all("services")} == {"None"}


def test_the_budget_refuses_a_second_eviction(space, ready):
    def wait_for_healthy(count):
        wait_until(lambda: space.all("pdb")[0]["status"]["currentHealthy"] == count)

    wait_for_healthy(4)
    space.evict("moe-0")
    with pytest.raises(Refusal, match="disruption budget"):
        space.evict("moe-2")

    space.kubectl("delete", "pod", "moe-0", "--force", "--wait=false")
    space.pods(4, node_of)
    space.report("moe-0")
    wait_for_healthy(4)
    space.evict("moe-2")
    space.report("moe-1", ready=False)
    wait_for_healthy(2)
    space.evict("moe-1")  # which serves nobody
    assert list(space.pods(2, is_stopping)) == ["moe-1", "moe-2"]


def test_an_upgrade_replaces_one_pod_at_a_time(space, ready):
    space.install(**TWO_BY_TWO, image={"repository": "registry.example/fp4serve", "tag": "next"})

    def is_new(pod):
        return node_of(pod) and pod["spec"]["containers"][0]["image"].endswith(":next")

    for done, name in enumerate(reversed(ready), 1):
        assert list(space.pods(1, is_stopping)) == [name]
        space.kubectl("delete", "pod", name, "--force", "--wait=false")
        space.pods(done, is_new)
        assert not any(map(is_stopping, space.all("pods")))
        space.report(name)
    assert "complete" in space.kubectl("rollout", "status", "statefulset/moe", "--timeout=30s")


def test_an_upgrade_gives_clients_time_to_find_each_new_pod(space, ready):
    space.install(**TWO_BY_TWO, minReadySeconds=5, extraArgs=["--no-graphs"])
    (last,) = space.pods(1, is_stopping)
    space.kubectl("delete", "pod", last, "--force", "--wait=false")
    space.pods(
        1, lambda pod: node_of(pod) and "--no-graphs" in pod["spec"]["containers"][0]["args"]
    )
    now = datetime.now(UTC).replace(microsecond=0)
    space.report(last, since=now.isoformat())
    assert list(space.pods(1, is_stopping)) == ["moe-2"]
    assert (datetime.now(UTC) - now).total_seconds() >= 5


def test_more_replicas_restart_no_pod(space, ready):
    space.install(**TWO_BY_TWO | {"replicas": 3})
    pods = space.pods(6, node_of)
    assert all(pods[name]["metadata"]["uid"] == ready[name]["metadata"]["uid"] for name in ready)
    assert (
        len({pod["metadata"]["labels"]["controller-revision-hash"] for pod in pods.values()}) == 1
    )


def test_the_split_can_change_only_while_nothing_serves(space, ready):
    for change in ({"shards": 4}, {"shardBy": "experts"}, {"model": MODEL | {"path": "next"}}):
        with pytest.raises(Refusal, match="serving /model in 2 shards by layers, and cannot roll"):
            space.install(**TWO_BY_TWO | change)
    for name in ready:
        space.report(name, ready=False)
    wait_until(lambda: not space.all("statefulsets")[0]["status"].get("readyReplicas"))
    assert "in 4 shards" in space.install(**TWO_BY_TWO | {"shards": 4})


def test_a_new_revision_is_a_new_model(space):
    space.install(model={"id": "owner/name", "revision": "v1"})
    space.report(*space.pods(1))
    wait_until(lambda: space.all("statefulsets")[0]["status"].get("readyReplicas"))
    with pytest.raises(Refusal, match=r"serving owner/name at v1, and cannot roll to .* at v2"):
        space.install(model={"id": "owner/name", "revision": "v2"})


def test_any_release_name_gets_pods(space):
    releases = ["n" * 52, "n" * 52 + "a", "n" * 52 + "b", "v3.1", "v3-1", "671", "true"]
    for release in releases:
        space.install(release=release)
    pods = space.pods(len(releases)).values()
    services = {service["metadata"]["name"] for service in space.all("services")}
    assert {pod["spec"]["subdomain"] for pod in pods} == services


def test_every_option_reaches_the_pod(space):
    space.create("ServiceAccount", "reader")
    space.create("RuntimeClass", "nvidia", apiVersion="node.k8s.io/v1", handler="nvidia")
    space.create("PriorityClass", "serving", apiVersion="scheduling.k8s.io/v1", value=10)
    spread = {"maxSkew": 1, "topologyKey": "rack", "whenUnsatisfiable": "ScheduleAnyway"}
    direct = {
        "serviceAccountName": "reader",
        "runtimeClassName": "nvidia",
        "priorityClassName": "serving",
        "imagePullSecrets": [{"name": "registry"}],
        "nodeSelector": {"pool": "experts"},
        "topologySpreadConstraints": [spread],
    }
    volume, mount = {"name": "more", "emptyDir": {}}, {"name": "more", "mountPath": "/more"}
    extras = {"extraVolumes": [volume], "extraVolumeMounts": [mount], "name": "own"}
    extras |= {"podLabels": {"team": "a"}, "podAnnotations": {"note": "b"}}
    hub = yaml.safe_load(example("docs/deployment.md", "HF_TOKEN"))
    space.install(**direct, **extras, **hub, gpuResource="nvidia.com/mig-3g.90gb")

    pod = space.pods(1)["own-0"]
    (container,), metadata = pod["spec"]["containers"], pod["metadata"]
    assert direct.items() <= pod["spec"].items()
    assert (metadata["labels"]["team"], metadata["annotations"]["note"]) == ("a", "b")
    assert (pod["spec"]["volumes"][-1], container["volumeMounts"][-1]) == (volume, mount)
    assert container["env"][1:] == hub["extraEnv"]
    assert container["resources"]["requests"]["nvidia.com/mig-3g.90gb"] == "1"


def test_the_service_monitor_selects_the_service(space):
    values = {"serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}}}
    with pytest.raises(Refusal, match='no matches for kind "ServiceMonitor"'):
        space.install(**values)
    define(space, "ServiceMonitor")
    space.install(**values)
    space.install(release="other")

    (monitor,) = space.all("servicemonitors", "--selector=release=prometheus")
    selector = ",".join(map("=".join, monitor["spec"]["selector"]["matchLabels"].items()))
    (service,) = space.all("services", f"--selector={selector}")
    ports = {port["name"]: port["port"] for port in service["spec"]["ports"]}
    assert [ports[each["port"]] for each in monitor["spec"]["endpoints"]] == [8451, 8451]


def test_this_cluster_would_notice_a_fault(space):
    with pytest.raises(Refusal, match="nodeAfinity"):
        space.install(release="misspelt", affinity={"nodeAfinity": {}})
    space.install(model={"volume": {"hostPath": {"path": "/models"}}})
    wait_until(lambda: "violates PodSecurity" in str(space.all("events")))
    assert not space.all("pods")
