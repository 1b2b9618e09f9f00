"""Each recipe is put through its platform's own checker, with awkward text in every field."""

import base64
import gzip
import json
import os
import random
import shlex
import signal
import subprocess
import tempfile
import tomllib

import pytest
import yaml

import stager as library
from stager.launchers import detect_shard
from stager.node.config import read_config
from stager.reading.fuse import mount_table
from tests.harness import tree, wait_until
from tests.harness.command import EXECUTABLE
from tests.node.data import BLOBS

AWKWARD = """a b 'c' "d" $HOME $(id) ${{e}} %h \\n; # é"""
COMMAND = """printf '%s\\n' "$(echo it\\'s)" $((6 * 7))"""


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def dest(tmp_path):
    return tmp_path / AWKWARD


@pytest.fixture
def config(photos, dest, write_config, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", photos.sas())
    dataset = {"source": photos.url(sas=False), "dest": dest, "exclude": ["*\u2028", "🦊"]}
    return write_config(dataset, name=f"{AWKWARD}.toml")


def assert_same_config(text, config):
    assert tomllib.loads(text)["dataset"] == read_config(config).datasets


def verify_unit(text, folder):
    """What systemd makes of a unit. Any remark on it is a failure."""
    (folder / "stager.service").write_text(text)

    def verify(level):
        return subprocess.run(
            ["systemd-analyze", "verify", "--man=no", folder / "stager.service"],
            env=os.environ | {"SYSTEMD_LOG_LEVEL": level},
            capture_output=True,
            text=True,
            check=True,
        )

    assert "stager.service" not in verify("info").stderr
    return verify("debug").stdout


def run_shell(script, tools=EXECUTABLE.parent):
    path = {"PATH": f"{tools}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["sh", "-c", script], env=os.environ | path, capture_output=True, text=True
    )
    return done.returncode, done.stdout


def test_systemd(stager, config, dest, tmp_path):
    parsed = verify_unit(stager("recipe", "systemd", config).stdout, tmp_path)
    assert f"RequiresMountsFor: {dest} " in parsed
    assert "Type: notify" in parsed
    assert "DefaultDependencies: no" in parsed  # so the boot does not wait for it


@pytest.mark.parametrize("package", [None, "git+https://example.com/stager.git"])
def test_cloud_init(config, tmp_path, package):
    text = library.recipe("cloud-init", config, package=package).text
    document = yaml.safe_load(text)
    embedded, unit = (file["content"] for file in document["write_files"])
    assert text.startswith("#cloud-config\n")
    assert_same_config(embedded, config)
    installed = "/opt/stager/bin/stager" if package else "/usr/local/bin/stager"
    verify_unit(unit.replace(installed, str(EXECUTABLE)), tmp_path)
    installs = [step[2:] for step in document["runcmd"] if step[1] == "install"]
    assert installs == [[f"stager @ {package}"]] * bool(package)


@pytest.mark.parametrize(
    ("workload", "choices"),
    [("job", {"nodes": 8, "command": COMMAND}), ("pod", {}), ("daemonset", {})],
)
def test_kubernetes(config, dest, workload, choices):
    import kubernetes_validate

    text = library.recipe("kubernetes", config, workload=workload, **choices).text
    config_map, resource, *services = yaml.safe_load_all(text)
    for document in (config_map, resource, *services):
        kubernetes_validate.validate(document, kubernetes_validate.utils.latest_version(), True)
    assert_same_config(config_map["data"]["node.toml"], config)
    pod = resource["spec"] if workload == "pod" else resource["spec"]["template"]["spec"]
    assert pod["volumes"][1]["hostPath"]["path"] == str(dest)
    main = pod["containers"][0]
    if workload == "job":
        assert resource["spec"]["completions"] == 8
        assert {"name": "STAGER_NODE_COUNT", "value": "8"} in pod["initContainers"][-1]["env"]
        assert main["command"][2].replace("$$", "\0") == COMMAND.replace("$", "\0")
    if workload == "daemonset":
        escaped = main["readinessProbe"]["exec"]["command"][2]
        assert "$" not in escaped.replace("$$", "")
        probe = escaped.replace("$$", "$")
        assert run_shell(probe)[0] == 5
        library.hook(config)
        assert run_shell(probe)[0] == 0


def test_a_kubernetes_job_has_its_identity_gpus_and_rendezvous(write_config):
    import kubernetes_validate

    config = write_config({"source": "az://photos", "dest": "/mnt/a"}, sas_file="sas")
    choices = {"nodes": 4, "gpus": 8, "name": "train", "service_account": "reader"}
    documents = list(yaml.safe_load_all(library.recipe("kubernetes", config, **choices).text))
    for document in documents:
        kubernetes_validate.validate(document, kubernetes_validate.utils.latest_version(), True)
    config_map, job, service = documents
    labels, pod = job["spec"]["template"]["metadata"]["labels"], job["spec"]["template"]["spec"]
    assert (labels["azure.workload.identity/use"], pod["serviceAccountName"]) == ("true", "reader")
    assert {"sku", "nvidia.com/gpu"} == {toleration["key"] for toleration in pod["tolerations"]}
    assert service["spec"]["selector"].items() <= labels.items()
    assert (service["spec"]["clusterIP"], service["spec"]["publishNotReadyAddresses"]) == (
        "None",
        True,
    )
    assert (job["spec"]["backoffLimitPerIndex"], pod["restartPolicy"]) == (6, "Never")
    assert job["metadata"]["name"] == service["metadata"]["name"] == pod["subdomain"] == "train"
    (*_, hook), (main,) = pod["initContainers"], pod["containers"]
    assert main["resources"] == {"limits": {"nvidia.com/gpu": 8}}
    for container in (hook, main):
        env = {variable["name"]: variable.get("value", "3") for variable in container["env"]}
        assert (env["MASTER_ADDR"], env["MASTER_PORT"]) == ("train-0.train", "29500")
        assert str(detect_shard(env | {"JOB_COMPLETION_INDEX": "3"})) == "3/4"
    sas_folder = os.path.dirname(tomllib.loads(config_map["data"]["node.toml"])["sas_file"])
    assert {"name": "sas", "mountPath": sas_folder} in hook["volumeMounts"]


@pytest.mark.root
def test_a_new_host_folder_goes_to_the_images_user(write_config, tmp_path):
    config = write_config({"source": "az://photos", "dest": "/mnt/a"}, status_file="/run/s.json")
    _, job, _ = yaml.safe_load_all(library.recipe("kubernetes", config).text)
    ask, give, hook = job["spec"]["template"]["spec"]["initContainers"]
    assert "securityContext" not in ask | hook
    for folder in ("owner", "host/new", "host/used/inside"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "owner").chmod(0o777)
    tmp_path.chmod(0o755)
    for container, user in ((ask, 1234), (give, 0)):
        script = container["command"][-1].replace("/etc/stager/", "").replace("/host/", "host/")
        subprocess.run(["sh", "-c", script], cwd=tmp_path, user=user, group=user, check=True)
    assert [(tmp_path / "host" / name).stat().st_uid for name in ("new", "used")] == [1234, 0]


def test_a_local_list_travels_inside_the_recipe(write_config, tmp_path):
    names = "a.jpg\r\ncaf\xe9 $(x).jpg\n".encode("latin-1")
    (tmp_path / "my list.csv").write_bytes(names)
    config = write_config({"source": "az://photos", "dest": "/mnt/a", "files": "my list.csv"})

    config_map, job, _ = yaml.safe_load_all(library.recipe("kubernetes", config).text)
    path = tomllib.loads(config_map["data"]["node.toml"])["dataset"][0]["files"]
    mounts = job["spec"]["template"]["spec"]["initContainers"][-1]["volumeMounts"]
    (key,) = (mount["subPath"] for mount in mounts if mount["mountPath"] == path)
    assert (path[-4:], base64.b64decode(config_map["binaryData"][key])) == (".csv", names)

    toml, _, file = yaml.safe_load(library.recipe("cloud-init", config).text)["write_files"]
    assert tomllib.loads(toml["content"])["dataset"][0]["files"] == file["path"]
    assert gzip.decompress(base64.b64decode(file["content"])) == names


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"a.jpg\n" * 30_000, "128 KiB"),
        (b"https://a.blob.core.windows.net/c/a.jpg?sig=x", "holds no secret"),
        (gzip.compress(b"a.jpg"), "plain text"),
    ],
    ids=["large", "secret", "compressed"],
)
def test_a_list_that_cannot_travel_is_refused(write_config, tmp_path, content, said):
    (tmp_path / "list").write_bytes(content)
    config = write_config({"source": "az://photos", "dest": "/mnt/a", "files": "list"})
    with pytest.raises(library.UsageError, match=said):
        library.recipe("kubernetes", config)


@pytest.mark.root
@pytest.mark.parametrize("kind", ["cloud-init", "kubernetes", "azureml"])
@pytest.mark.parametrize("written", ["in full", "beside a config on a shared disk"])
def test_what_the_nodes_may_have_keeps_its_path(
    write_config, tmp_path, monkeypatch, caplog, kind, written
):
    (tmp_path / "folder").mkdir()
    contents = {
        "one.jpg": b"data",
        "large": b"a.jpg\n" * 30_000,
        "signed": b"https://a.blob.core.windows.net/c/a.jpg?sig=SECRET",
        "list.gz": gzip.compress(b"a.jpg"),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    lists, prefix = ["large", "signed", "list.gz"], ""
    if written == "in full":
        lists, prefix = [*lists, "absent.csv"], f"{tmp_path}/"
    else:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "elsewhere"))
    config = write_config(
        {"source": f"{prefix}folder", "dest": "/mnt/a", "files": [prefix + name for name in lists]},
        {"source": f"{prefix}one.jpg", "dest": "/mnt/b"},
    )
    text = library.recipe(kind, config).text
    for name in ("folder", "one.jpg", *lists):
        assert str(tmp_path / name) in text
        assert f"{tmp_path / name}, which every node must have" in caplog.text
    assert "SECRET" not in text + caplog.text


def test_cloud_init_embeds_only_what_a_vm_can_be_given(write_config, tmp_path):
    lists = [tmp_path / "first", tmp_path / "second"]
    for number, path in enumerate(lists):
        path.write_text(random.Random(number).randbytes(36_000).hex())
    config = write_config({"source": "az://photos", "dest": "/mnt/a", "files": lists})
    text = library.recipe("cloud-init", config, package="/a.whl", user="daemon").text
    assert len(text.encode()) < 65_536
    assert [str(path) in text for path in lists] == [False, True]


def test_a_sas_file_that_something_gives_the_pod_needs_no_secret(write_config):
    config = write_config({"source": "az://photos", "dest": "/mnt/a"}, sas_file="/vault/sas")
    text = library.recipe("kubernetes", config).text
    assert 'sas_file = "/vault/sas"' in text
    assert "secretName" not in text


def test_lists_that_braces_name_may_lie_on_a_shared_disk(write_config, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "elsewhere"))
    (tmp_path / "part-1.txt").write_text("a.jpg\n")
    config = write_config({"source": "az://photos", "dest": "/mnt/a", "files": "part-{0,1}.txt"})
    assert f"{tmp_path}/part-{{0,1}}.txt" in library.recipe("kubernetes", config).text


def test_kubernetes_takes_no_name_for_a_boolean_or_a_number(config):
    text = library.recipe("kubernetes", config, name="y", service_account="1e3").text
    assert "subdomain: 'y'\n" in text
    assert "serviceAccountName: '1e3'\n" in text


def test_a_dest_that_switches_is_given_the_folder_above(write_config):
    config = write_config({"source": "az://photos", "dest": "/mnt/models/live", "switch": True})
    assert "mountPath: /mnt/models\n" in library.recipe("kubernetes", config).text
    unit = library.recipe("systemd", config, user="daemon").text
    assert "/mnt/models" in unit and "/mnt/models/live" not in unit


@pytest.mark.parametrize("place", ["/data", "/opt/data"])
def test_a_pod_mounts_nothing_over_its_images_own_folders(write_config, place):
    config = write_config({"source": "az://photos", "dest": place, "switch": True})
    with pytest.raises(library.UsageError, match="over the image's own"):
        library.recipe("kubernetes", config)


def test_a_units_user_is_given_its_folders_and_no_others(write_config, tmp_path):
    (tmp_path / "existing").mkdir(mode=0o711)
    files = {"status_file": "a b/status.json", "prometheus_file": "existing/stager.prom"}
    config = write_config({"source": "az://photos", "dest": "dest"}, umask="077", **files)
    unit = library.recipe("systemd", config, user="daemon").text
    verify_unit(unit, tmp_path)
    for line in unit.splitlines():
        if line.startswith("ExecStartPre=-+"):
            words = shlex.split(line.partition("+")[2].replace("$$", "$"))
            subprocess.run([str(os.getuid()) if w == "daemon" else w for w in words], check=True)
    modes = [(tmp_path / name).stat().st_mode & 0o777 for name in ("dest", "a b", "existing")]
    assert modes == [0o700, 0o700, 0o711]


@pytest.mark.root
def test_a_units_mount_is_mounted_again_when_it_dies(stager, photos, write_config, tmp_path, cache):
    dest = tmp_path / "mounted"
    dataset = {"source": photos.url(), "dest": dest, "mode": "mount", "cache_dir": cache}
    config = write_config(dataset, status_file="status.json")
    unit = library.recipe("systemd", config, user="daemon").text
    assert "User: daemon" in verify_unit(unit, tmp_path)
    assert "\nRestart=on-failure\n" in unit

    def server():
        return mount_table.process_of(mount_table.own_layers(str(dest)))

    def says_ready():
        return json.loads((tmp_path / "status.json").read_text())["ready"]

    hook = stager.start(*unit.partition("\nExecStart=")[2].partition("\n")[0].split()[1:])
    try:
        library.wait(dest, timeout=60)
        wait_until(says_ready)
        os.kill(first := server(), signal.SIGKILL)
        wait_until(lambda: server() not in (None, first))
        assert tree(dest) == BLOBS
        wait_until(says_ready)
    finally:
        hook.terminate()
        hook.wait()
        mount_table.detach(str(dest))


def test_the_sbatch_script_gives_the_hook_and_the_command_a_rendezvous(config, tmp_path):
    stand_ins = {
        "scontrol": "printf '%s\\n' gpu-7 gpu-8",
        "srun": 'shift 2; SLURM_NODEID=1 SLURM_STEP_NUM_NODES=2 exec "$@"',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    command = "echo $MASTER_ADDR:$MASTER_PORT $NODE_RANK/$STAGER_NODE_COUNT $PET_NPROC_PER_NODE"
    script = library.recipe("slurm", config, nodes=2, gpus=4, name="train", command=command).text
    assert "--job-name=train\n" in script
    assert "\n#SBATCH --gpus-per-node=4\n" in script
    as_hook = script.replace(f"{EXECUTABLE} hook", f"sh -c '{command}'")
    assert run_shell(as_hook, tmp_path) == (0, "gpu-7:29500 1/2 4\n" * 2)
    with_own_port = f"export MASTER_PORT=31000\n{as_hook}"
    assert run_shell(with_own_port, tmp_path) == (0, "gpu-7:31000 1/2 4\n" * 2)


def test_the_sbatch_script_stages_and_only_then_trains(photos, config, dest, tmp_path):
    srun = tmp_path / "srun"
    srun.write_text('#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift; done\nexec "$@"\n')
    srun.chmod(0o755)
    script = library.recipe("slurm", config, nodes=4, command=COMMAND).text
    assert "#SBATCH --nodes=4\n" in script
    assert run_shell(script, tmp_path) == (0, "it's\n42\n")
    assert tree(dest) == BLOBS
    photos.put("frozen.jpg", b"x", tier="Archive")
    assert run_shell(script, tmp_path) == (1, "")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_azureml(config, dest, tmp_path):
    from azure.ai.ml import load_job

    (tmp_path / "job.yml").write_text(
        library.recipe("azureml", config, nodes=4, command=COMMAND).text
    )
    job = load_job(tmp_path / "job.yml")
    assert job.resources.instance_count == 4
    assert "${{" not in job.command
    assert run_shell(job.command) == (0, "it's\n42\n")
    assert tree(dest) == BLOBS


def test_azureml_refuses_a_command_that_it_would_take_for_a_template(config):
    with pytest.raises(library.UsageError, match="as an input"):
        library.recipe("azureml", config)


@pytest.mark.parametrize("kind", ["systemd", "cloud-init", "kubernetes", "slurm", "azureml"])
@pytest.mark.parametrize(
    "line",
    [
        'registry = "https://a.blob.core.windows.net/r?sv=1&sig=SECRET"',
        'registry = "https://me:SECRET@example.com/r"',
        'storage_options = {account_key = "SECRET"}',
        'storage_options = {connection_string = "AccountName=a;AccountKey=SECRET"}',
        "# the key is SECRET",
    ],
)
def test_no_secret_reaches_a_recipe(tmp_path, kind, line):
    config = tmp_path / "node.toml"
    config.write_text(f'{line}\n[[dataset]]\nsource = "az://photos"\ndest = "/mnt/a"\n')
    try:
        said = json.dumps(library.recipe(kind, config).as_dict())
    except library.UsageError as refusal:
        said = str(refusal)
        assert "holds no secret" in said
    assert "SECRET" not in said


@pytest.mark.parametrize(
    ("kind", "keys", "choices", "said"),
    [
        ("helm", {}, {}, "There are systemd"),
        ("systemd", {}, {"nodes": 2}, "takes no --nodes"),
        ("slurm", {}, {"nodes": 0}, "--nodes takes"),
        ("slurm", {}, {"command": "curl https://a/b?sig=x"}, "seems to hold"),
        ("cloud-init", {}, {"package": "git+https://SECRET@host/s.git"}, "seems to hold"),
        ("azureml", {}, {"package": "https://SECRET:x@host/s.whl"}, "seems to hold"),
        ("azureml", {}, {"image": "me:SECRET@host/image"}, "seems to hold"),
        ("slurm", {}, {"command": "git clone https://SECRET@host/a && make"}, "seems to hold"),
        ("slurm", {}, {"command": "az login -u app -p SECRET && train"}, "seems to hold"),
        ("slurm", {}, {"command": "curl -u me:SECRET host && train"}, "seems to hold"),
        ("slurm", {}, {"command": "WANDB_KEY=SECRET train"}, "seems to hold"),
        ("slurm", {}, {"command": "HF_TOKEN=SECRET python train.py"}, "seems to hold"),
        ("slurm", {}, {"command": "train --api-key SECRET0123456789ab"}, "seems to hold"),
        ("slurm", {}, {"command": "AWS_SECRET_ACCESS_KEY=SECRET/a train"}, "seems to hold"),
        ("slurm", {}, {"command": f"train --key SECRET/{'a' * 79}=="}, "seems to hold"),
        ("kubernetes", {"files": "https://SECRET@host/list.csv"}, {}, "seems to hold"),
        ("slurm", {"source": "d:latest", "shard": "auto"}, {"nodes": 2}, "--stable-shards"),
        ("cloud-init", {}, {"package": "stager"}, "URL or the path"),
        ("slurm", {}, {"name": "a\n#SBATCH --mem=1"}, "--name takes"),
        ("slurm", {}, {"service_account": "a"}, "takes no --service-account"),
        ("systemd", {}, {"user": "a\nExecStart=b"}, "--user takes"),
        ("kubernetes", {}, {"service_account": "A B"}, "--service-account takes"),
        ("kubernetes", {}, {"workload": "daemonset", "gpus": 1}, "only stages"),
        ("kubernetes", {"source": "."}, {}, "node will not have"),
        ("cloud-init", {"files": "absent.csv"}, {}, "node will not have"),
        ("azureml", {"files": "node.toml"}, {}, "no room"),
        ("kubernetes", {"mode": "mount"}, {}, "init container"),
        ("kubernetes", {"require_mount": True}, {}, "guard nothing"),
        ("kubernetes", {"shard": "auto"}, {"workload": "daemonset"}, "needs --workload job"),
        ("kubernetes", {"replicate": True}, {"workload": "pod"}, "needs --workload job"),
    ],
)
def test_what_could_not_work_is_refused(write_config, kind, keys, choices, said):
    config = write_config({"source": "az://photos", "dest": "/mnt/a"} | keys)
    with pytest.raises(library.UsageError, match=said) as refusal:
        library.recipe(kind, config, **choices)
    assert "SECRET" not in str(refusal.value)


@pytest.mark.parametrize(
    "choices",
    [
        {"package": "git+ssh://git@host/stager.git@v1"},
        {"package": "git+https://host/stager.git@v1"},
        {"package": "git+https://org@dev.azure.com/org/project/_git/stager"},
        {"command": "python train.py --sig=0.5"},
        {"image": "stager:1@sha256:0123"},
        {"command": "HF_TOKEN=$HF_TOKEN train --max-tokens 512 --pad-token eos --token /run/t"},
    ],
)
def test_what_only_looks_like_a_secret_is_kept(write_config, choices):
    config = write_config({"source": "az://photos@account", "dest": "/mnt/a"})
    assert next(iter(choices.values())) in library.recipe("azureml", config, **choices).text


@pytest.mark.parametrize(
    ("kind", "package"),
    [("cloud-init", "/a.whl"), ("azureml", "/a.whl"), ("azureml", None), ("kubernetes", None)],
)
def test_a_config_that_replicates_is_installed_with_torch(write_config, kind, package):
    config = write_config({"source": "az://photos", "dest": "/mnt/a", "replicate": True})
    assert "stager[torch]" in library.recipe(kind, config, package=package).text
