"""What the Helm chart renders, and the values that it refuses."""

import json
import re

import pytest
import yaml

from fp4serve_server import __version__
from tests.support.helm import CHART, DEEPSEEK, MODEL, Refusal, helm, render
from tests.support.programs import needs

pytestmark = [pytest.mark.deploy, needs("helm")]

PROMETHEUS = CHART.parents[1] / "prometheus/prometheus.yml"
PAGE = CHART.parents[2] / "docs/deployment.md"
OPEN = {"tokens": {}, "allowUnauthenticated": True, "allowPlaintext": False}


def pod_of(*flags, **values):
    return render(*flags, **values)["StatefulSet"]["spec"]["template"]["spec"]


def container_of(**values):
    return pod_of(**values)["containers"][0]


@pytest.mark.parametrize("flags", [(), DEEPSEEK], ids=["least", "deepseek"])
def test_it_passes_lint(flags):
    assert "0 chart(s) failed" in helm("lint", "--strict", *flags, values={})


def test_the_image_is_of_this_version():
    assert container_of()["image"] == f"registry.example/fp4serve:{__version__}"


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"image": {}}, "set image.repository"),
        ({"image": {"repository": "registry.example/fp4serve:1"}}, "'/image/repository'"),
        ({"tokens": {}}, "set tokens.secret or tls.clientCaSecret, or allowUnauthenticated"),
        ({"tokens": {}, "tls": {"secret": "tls"}}, "anyone could call"),
        ({"tokens": {}, "allowUnauthenticated": "false"}, "got string, want boolean"),
        ({"tokens": {"secret": "tokens", "computeKey": ""}}, "'/tokens/computeKey'"),
        ({"tokens": {"weightsKey": "w"}, "allowUnauthenticated": True}, "needs tokens.secret"),
        ({"allowPlaintext": False}, "plain text: set tls.secret, or allowPlaintext"),
        (OPEN | {"extraArgs": ["--weights-tokens=/t"]}, "plain text"),
        (OPEN | {"extraEnv": [{"name": "FP4SERVE_COMPUTE_TOKENS", "value": "/t"}]}, "plain text"),
        ({"tls": {"clientCaSecret": "ca"}}, "tls.clientCaSecret needs tls.secret"),
        ({"tls": {"secretName": "tls"}}, "'secretName' not allowed"),
        ({"shard": 2}, "'shard' not allowed"),
        ({"shards": 0}, "'/shards': minimum"),
        ({"shards": 1.5}, "want integer"),
        ({"shards": None}, "missing property 'shards'"),
        ({"model": MODEL | {"revision": "main"}}, "model.revision needs model.id"),
        ({"store": {"size": "big"}}, "'/store/size'"),
        ({"store": {"enabled": True}, "extraArgs": ["--no-store"]}, "store.enabled cannot go with"),
        ({"shardBy": "tokens"}, "one of 'experts', 'layers'"),
        ({"model": MODEL | {"id": "owner/name"}}, "not both"),
        ({"model": MODEL | {"path": "../etc"}}, "must stay inside"),
        ({"model": {"path": "folder"}}, "model.path needs model.volume"),
        ({"model": {"id": "/models/folder"}}, "'/model/id'"),
        ({"model": {"volume": {"claimName": "models"}}}, "'/model/volume/claimName'"),
        ({"model": {"downloads": {"emptyDir": {}}}}, "model.downloads needs model.id"),
        ({"resources": {"limits": {"nvidia.com/gpu": 8}}}, "set shards for more"),
        ({"extraArgs": ["--shards=2"]}, "the chart sets --shards"),
        ({"extraArgs": ["--compute-tokens", "/t"]}, "the chart sets --compute-tokens"),
        ({"extraArgs": ["--layers", "1", "--layers=2"]}, "--layers is given more than once"),
        ({"podLabels": {"app.kubernetes.io/name": "other"}}, "selects its pods by"),
        ({"name": "n" * 53}, "'/name': maxLength"),
    ],
    ids=lambda each: json.dumps(each)[:60] if isinstance(each, dict) else "",
)
def test_bad_values_are_refused(values, said):
    with pytest.raises(Refusal, match=re.escape(said)):
        render(**values)


def test_a_cluster_without_ordinal_labels_is_refused():
    with pytest.raises(Refusal, match="requires kubeVersion"):
        render("--kube-version=1.27.9")


def test_only_the_value_lets_anyone_in():
    flag = "--allow-unauthenticated"
    assert flag in container_of(tokens={}, allowUnauthenticated=True)["args"]
    assert flag not in container_of()["args"]
    assert flag not in container_of(tokens={}, tls={"secret": "a", "clientCaSecret": "b"})["args"]


def test_tokens_need_no_value_if_there_is_tls():
    for tls in ({"tls": {"secret": "tls"}}, {"extraArgs": ["--tls-cert=/c", "--tls-key=/k"]}):
        assert "--allow-plaintext" not in container_of(**tls, allowPlaintext=False)["args"]
    assert "--allow-plaintext" in container_of()["args"]


def test_extra_args_can_choose_the_device():
    args = container_of(extraArgs=["--device=cuda:0"])["args"]
    assert [each for each in args if "--device" in each] == ["--device=cuda:0"]


@pytest.mark.parametrize(
    ("values", "has_claims"),
    [
        ({}, True),
        ({"model": MODEL}, False),
        ({"model": MODEL, "tokens": {"secret": "t", "weightsKey": "w"}, "replicas": 2}, True),
        ({"model": MODEL, "store": {"enabled": True}}, True),
        ({"store": {"enabled": False}}, False),
        ({"extraArgs": ["--store=/var/lib/fp4serve"]}, False),
        ({"extraEnv": [{"name": "FP4SERVE_NO_STORE", "value": "false"}]}, False),
    ],
)
def test_the_stores_folder_is_a_claim_or_is_read_only(values, has_claims):
    spec = render(**values)["StatefulSet"]["spec"]
    claims = [each["metadata"]["name"] for each in spec.get("volumeClaimTemplates", [])]
    mounts = spec["template"]["spec"]["containers"][0]["volumeMounts"]
    (mount,) = (each for each in mounts if each["mountPath"] == "/var/lib/fp4serve")
    assert claims == ([mount["name"]] if has_claims else [])
    assert mount.get("readOnly", False) != has_claims


def test_a_new_claim_is_given_to_the_servers_group_and_the_model_is_not():
    store = {"enabled": True, "size": "1Ti", "storageClassName": "fast"}
    spec = render(model=MODEL, store=store)["StatefulSet"]["spec"]
    claim, pod = spec["volumeClaimTemplates"][0]["spec"], spec["template"]["spec"]
    assert (claim["storageClassName"], claim["resources"]["requests"]["storage"]) == ("fast", "1Ti")
    context = pod["securityContext"]
    assert (context["fsGroup"], context["fsGroupChangePolicy"]) == (10001, "OnRootMismatch")
    (model,) = (each for each in pod["volumes"] if each["name"] == "model")
    assert model["persistentVolumeClaim"] == {"claimName": "models", "readOnly": True}


def test_ipv6_and_further_flags():
    args = container_of(ipv6=True, extraArgs=["--batch-rows", "64"])["args"]
    assert {"--listen=[::]:50051", "--metrics=[::]:8451", "--allow-public-metrics"} <= set(args)
    assert args[-2:] == ["--batch-rows", "64"]


@pytest.mark.parametrize("seconds", [31, 3600, 10_000_000])
def test_the_startup_probe_waits_as_long_as_it_is_told(seconds):
    probe = container_of(startupSeconds=seconds)["startupProbe"]
    assert probe["httpGet"]["path"] == "/readyz"
    assert 0 <= probe["failureThreshold"] * probe["periodSeconds"] - seconds < 5


def test_a_pod_can_write_only_scratch_space_and_has_no_token():
    pod = pod_of(*DEEPSEEK, tls={"secret": "tls", "clientCaSecret": "ca"})
    (container,) = pod["containers"]
    writable = {each["name"] for each in container["volumeMounts"] if not each.get("readOnly")}
    assert writable == {"tmp", "cache"}
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert pod["automountServiceAccountToken"] is pod["enableServiceLinks"] is False


def test_a_hugging_face_id_is_downloaded_into_its_volume():
    claim = {"persistentVolumeClaim": {"claimName": "hub"}}
    pod = pod_of(model={"id": "owner/name", "revision": "v1", "downloads": claim})
    (container,) = pod["containers"]
    home = re.search(r"HF_HOME=(\S+)", (CHART.parents[2] / "Dockerfile").read_text())[1]
    assert {"--model=owner/name", "--revision=v1"} <= set(container["args"])
    assert {"name": "downloads", "mountPath": home} in container["volumeMounts"]
    assert {"name": "downloads"} | claim in pod["volumes"]


def test_the_service_monitor_has_the_jobs_that_the_alerts_expect():
    assert "ServiceMonitor" not in render()
    endpoints = render(serviceMonitor={"enabled": True})["ServiceMonitor"]["spec"]["endpoints"]
    rules = [{rule["targetLabel"]: rule for rule in each["relabelings"]} for each in endpoints]
    jobs = yaml.safe_load(PROMETHEUS.read_text())["scrape_configs"]
    assert [each["job"]["replacement"] for each in rules] == [job["job_name"] for job in jobs]
    paths = [job.get("metrics_path", "/metrics") for job in jobs]
    assert [each["path"] for each in endpoints] == paths
    assert rules[0]["instance"] == rules[1]["instance"]


def test_the_page_names_every_value():
    def names(values, prefix=""):
        for key, value in values.items():
            if value and isinstance(value, dict) and key not in ("resources", "podSecurityContext"):
                yield from names(value, f"{key}.")
            else:
                yield prefix + key

    page, values = PAGE.read_text(), yaml.safe_load((CHART / "values.yaml").read_text())
    assert [name for name in names(values) if f"`{name}`" not in page] == []
